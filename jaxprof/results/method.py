"""How a case was measured. Reports go by this, and never by which back end it was."""

from dataclasses import dataclass
from enum import StrEnum


class Clock(StrEnum):
    HOST = "host"  # around a call, so it includes the launch and the wait
    DEVICE = "device"  # the time that the device was busy
    OTHER_TOOL = "other tool"  # whatever that tool reported


@dataclass(frozen=True)
class Method:
    runtime_name: str = "the runtime"  # as a sentence names it
    is_jaxs_own: bool = False  # If so, reports need not name the runtime.
    # Errors are against JAX's values on the host, and not against an earlier case's.
    errors_against_jax: bool = False
    # What stands between the layers in the name of a row that holds several.
    name_separator: str | None = None
    # The rest is about the rows' times alone. None is unknown.
    clock: Clock | None = None
    # What ran alone was cut from the compiled model, so it is fused as it is there.
    keeps_fusion: bool | None = None
    # Each of a row's kernels was timed by itself, and the row has their sum.
    per_kernel: bool = False
    # The time of an empty call was taken off each time.
    floor_is_subtracted: bool = False
    # In a loop, one call was timed and multiplied by the number of calls.
    loops_are_scaled: bool = False


LAYERS_ON_XLA = Method(
    "XLA", is_jaxs_own=True, clock=Clock.HOST, keeps_fusion=False, loops_are_scaled=True
)
SLICES_ON_TFLITE = Method(
    "TFLite",
    clock=Clock.HOST,
    keeps_fusion=True,
    per_kernel=True,
    floor_is_subtracted=True,
    errors_against_jax=True,
)
