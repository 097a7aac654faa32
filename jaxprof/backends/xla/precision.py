"""What float32 means on a device."""

from jaxprof.backends.xla.devices import Device
from jaxprof.graph import internals, primitives
from jaxprof.graph.layers import LayerGraph

_FIRST_WITH_TF32 = 8  # NVIDIA's compute capability, from the A100 on


def uses_tf32(graph: LayerGraph, device: Device) -> bool | None:
    """Whether any float32 matmul or convolution may round its inputs to TF32. None is unknown."""
    if device.platform != "gpu":
        return False
    major = str(getattr(device.jax_device, "compute_capability", "")).partition(".")[0]
    if not major.isdecimal():  # AMD's are names.
        return None
    precisions = {
        str(equation.params["precision"]).upper()
        for op in graph.whole.ops
        for equation in internals.nested_equations(op.equation)
        if equation.primitive.name in primitives.CONTRACTIONS
        and any(operand.aval.dtype == "float32" for operand in equation.invars)
    }
    return int(major) >= _FIRST_WITH_TF32 and any(map(_allows_tf32, precisions))


def _allows_tf32(precision: str) -> bool:
    """`precision` is a pair of `Precision`s, a `DotAlgorithmPreset` or None, as text."""
    return any(
        word in precision.replace("HIGHEST", "") for word in ("NONE", "DEFAULT", "HIGH", "TF32")
    )
