"""Narrows a tensor's range, so that a few large values do not make int8's steps coarse.

The quantiser's own ways to clip are for weights only, so just its histogram is used here.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from jaxprof.backends.tflite.converter.quantizing import Calibration, Range, keeping_all_tensors
from jaxprof.backends.tflite.flatbuffer.interpreting import invoke
from jaxprof.backends.tflite.flatbuffer.model_file import CONTRACTIONS, Graph
from jaxprof.sources.notation import LEAST_ERROR, PERCENTILE

_CLIPPED_SHARE = 1e-4  # at each end, for PERCENTILE
_STEPS = 255
# For LEAST_ERROR, each end is tried at these parts of its distance from zero.
_SHRINKINGS = np.geomspace(1, 0.02, 60)


def with_narrow_ranges(
    path: Path, graph: Graph, calibration: Calibration, batches: Iterable[Sequence[Any]]
) -> Calibration:
    """Takes a second pass over the batches that `calibration` came from."""
    from ai_edge_quantizer.utils.histogram_utils import DynamicHistogram

    whole = _never_clipped(graph)
    ranges = {
        t: x for t, x in calibration.ranges.items() if t not in whole and x.highest > x.lowest
    }
    histograms = {tensor: DynamicHistogram() for tensor in ranges}
    for tensor, found in ranges.items():  # The first values fix the bins, so order has no say.
        histograms[tensor].add(np.array([found.lowest, found.highest]))
    interpreter = keeping_all_tensors(path)
    for batch in batches:
        invoke(interpreter, graph, batch)
        for tensor, found in ranges.items():
            values = interpreter.get_tensor(tensor).reshape(-1)
            # Any range holds zero exactly. What lies below the range is a pool's padding.
            histograms[tensor].add(values[(values != 0) & (values >= found.lowest)])
    narrowed = {
        name: {tensor: narrow(histograms[tensor], found) for tensor, found in ranges.items()}
        for name, narrow in ((PERCENTILE, _by_percentile), (LEAST_ERROR, _by_least_error))
    }
    return replace(calibration, narrowed=narrowed)


def _never_clipped(graph: Graph) -> set[int]:
    """The inputs, and all after the last matmul, where the rare large value is the answer."""
    tensors = set(graph.subgraph.outputs)
    for op in reversed(graph.ops):
        if graph.kind(op) not in CONTRACTIONS and tensors.intersection(graph.writes(op)):
            tensors.update(graph.reads(op))
    return tensors.union(graph.subgraph.inputs)


def _edges(histogram: Any) -> Any:
    return histogram.lower_bound + histogram.bin_width * np.arange(len(histogram.counts) + 1)


def _by_percentile(histogram: Any, whole: Range) -> Range:
    shares, edges = np.cumsum(histogram.counts) / histogram.counts.sum(), _edges(histogram)
    first, last = np.searchsorted(shares, [_CLIPPED_SHARE, 1 - _CLIPPED_SHARE])
    return Range(max(whole.lowest, float(edges[first])), min(whole.highest, float(edges[last + 1])))


def _by_least_error(histogram: Any, whole: Range) -> Range:
    """The range for which the squared errors of clipping and of rounding add up to the least."""
    counts, centres = histogram.counts, _edges(histogram)[:-1] + histogram.bin_width / 2
    lows, highs = min(whole.lowest, 0) * _SHRINKINGS, max(whole.highest, 0) * _SHRINKINGS
    below = np.square(np.maximum(lows[:, None] - centres, 0)) @ counts
    above = np.square(np.maximum(centres - highs[:, None], 0)) @ counts
    rounding = counts.sum() * np.square((highs - lows[:, None]) / _STEPS) / 12
    low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), rounding.shape)
    return Range(float(lows[low]), float(highs[high]))
