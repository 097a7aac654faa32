"""The code of each kind of warning. Programs go by the code, and never by a warning's text."""

from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    WarningCode = Literal[
        # The model, as it was traced
        "dtype-mismatch",
        "hidden-gradient",
        "inference-mode",
        "missing-state",
        "nchw",
        "no-parameters",
        "not-as-written",
        "same-program",
        # Converting it for TFLite
        "calibrated-on-input",
        "conversion-differs",
        "damaged-pictures",
        "low-accuracy",
        "needs-litert",
        "one-class",
        "random-quantization",
        "state-scales-differ",
        "training-mode",
        "unchecked-conversion",
        # Running it
        "cpu-fallback",
        "delegate-unused",
        "gpu-unused",
        "no-fp16",
        "not-finite",
        "out-of-memory",
        "output-differs",
        "software-adapter",
        "throttled",
        "too-many-threads",
        "unreadable-sensors",
        # The profiler and its trace
        "command-buffers",
        "damaged-hlo",
        "host-clock",
        "lost-events",
        "lost-events-alone",
        "no-fences",
        "no-profiler",
        "no-trace",
        "outside-windows",
        "profiler-warning",
        # How far the figures can be trusted
        "copied-update",
        "dispatch-floor",
        "fenced-differs",
        "few-samples",
        "large-error",
        "noisy",
        "page-faults",
        "rows-differ",
        "shared-kernel",
        "unknown-branches",
        "unnamed-kernels",
        # An imported file
        "cold-run",
        "cumulative",
        "launch-times",
        "layers-differ",
        "mixed-shapes",
        "more-tables",
        "no-calls",
        "no-end",
        "overlapping-runs",
        "percentages-differ",
        "rows-missing",
        "statistics-disordered",
        "sum-differs",
        "total-differs",
        "two-times",
        "unconfirmed-job",
        "unread-cell",
        "unread-line",
        # A comparison
        "gate",
    ]
else:
    # Saved runs are checked against their annotations, and may hold another release's codes.
    WarningCode = str
