"""One call of a layer, as the converter's process knows it, without JAX."""

import re
from dataclasses import dataclass

# Followed by the call's number. A layer's own name could hold any character.
SCOPE_PREFIX = "jaxprof_call_"
# The converter prints this, and the mode, once the float model has passed its check.
QUANTIZING = "quantizing"


@dataclass(frozen=True)
class Call:
    layer: int
    reads: list[int]  # the earlier calls whose outputs it takes, of those that vary
    varies: bool  # False if it is the same for any input
    flops: int
    contracts: bool  # it holds a matmul or a convolution


def named_in(text: str) -> list[int]:
    """The calls that a tensor's name or an error message mentions."""
    return list(dict.fromkeys(map(int, re.findall(rf"{SCOPE_PREFIX}(\d+)", text))))
