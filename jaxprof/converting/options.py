"""The options of TFLite that `convert` takes, on the command line and in Python."""

EDGE_OPTIONS = (
    "quantize",
    "keep_float",
    "rules",
    "calibration",
    "keep_int16",
    "ranges",
    "data",
    "preprocess",
)
