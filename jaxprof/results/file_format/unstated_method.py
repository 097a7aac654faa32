"""The method of a case whose file does not state one: an early run, a CSV or another tool's."""

from dataclasses import replace

from jaxprof.results.method import LAYERS_ON_XLA, SLICES_ON_TFLITE, Clock, Method
from jaxprof.results.profile import Case


def with_method(case: Case) -> Case:
    """Works out how a case was measured, if its file does not say."""
    if case.runtime == "tflite" and not (case.accelerator or case.tool):
        case = replace(case, accelerator="cpu")  # Earlier releases had no other accelerator.
    return replace(case, method=_method_of(case)) if case.method == Method() else case


def _method_of(case: Case) -> Method:
    if case.tool:
        separator = " + " if case.runtime == "tensorrt" else None
        return Method(name_separator=separator, clock=Clock.OTHER_TOOL, keeps_fusion=False)
    if case.runtime == "xla":
        is_on_device = any(row.alone_on_host for row in case.rows)
        return replace(LAYERS_ON_XLA, clock=Clock.DEVICE if is_on_device else Clock.HOST)
    if case.runtime == "tflite":
        # Only a measured case has a board. A case from a CSV has lost its kernels.
        return replace(SLICES_ON_TFLITE, per_kernel=case.board is not None)
    return Method()
