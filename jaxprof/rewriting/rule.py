"""What `tune` and the tables know of a rule. It is plain values, so it needs no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rule:
    # The name of the function in the rule's file that finds the pattern, and the CSV's `fix`.
    name: str
    words: str  # the replacement, as a noun: "shifted products"
    reason: str  # a sentence on why the replacement can be faster
    by_hand: str  # a sentence on how to make the change in the model's code
    # About the speed-up of a layer that suits the rule. It orders the rules, and is never shown.
    usual_gain: float
    # JAX's, and "tflite" if the rule can help a model that is then converted.
    platforms: tuple[str, ...] = ("cpu", "gpu", "tpu")
    is_exact: bool = True  # False if more than rounding may differ, which needs --max-error
    # False where random arrays, or the layer without its neighbours, would give a misleading time.
    is_timed_alone: bool = True
    needs_prepared_weights: bool = False  # The pattern asks for `Program.is_prepared` operands.
    # The replacement relies on `optimization_barrier`, which some compilers must be told to keep.
    keeps_barriers: bool = False
    saves_memory: bool = False  # It is worth trying to get below --max-memory.
