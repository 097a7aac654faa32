"""What XLA's experiments know of a model, and the advice that makes a change in the user's code."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from jaxprof.tuning.bench import Advice, Trial
from jaxprof.tuning.change import Change
from jaxprof.tuning.comparability import Comparability
from jaxprof.tuning.diffs import diff_of
from jaxprof.tuning.source_code import SourceSite
from jaxprof.tuning.xla.lines_to_paste import (
    CallingConvention,
    JitSettings,
    cast_lines,
    jit_lines,
    setup_lines,
)

# A change's settings.
DONATE, DTYPE, PRECISION = "donate_argnums", "dtype", "matmul_precision"


@dataclass(frozen=True)
class LayerSite:
    site: SourceSite
    framework: str | None  # if the site calls a framework's own layer, such as a Dense
    other_caller: str | None  # a place outside the tuned call that also runs the site


@dataclass(frozen=True)
class BlockSite:
    """A call of a module or a function that holds several layers."""

    name: str
    depth: int
    site: SourceSite
    framework: str | None
    method: str
    layers: list[str]
    # Another caller, if the block has modules whose state `jax.checkpoint` could not carry for it.
    blocking_caller: str | None


@dataclass(frozen=True)
class ScanSite:
    site: SourceSite  # of the call of `scan`, or of the decorator
    length: int
    unroll: int


@dataclass(frozen=True)
class XlaOutline:
    original: Trial
    rounding: float
    random: list[str]
    comparability: Comparability
    checked_batch: int | None
    platform: str
    calling: CallingConvention
    compiler_options: Mapping[str, Any]  # the model's own
    has_exact_products: bool  # Some float32 product asks for more than the default precision.
    layers: Mapping[str, LayerSite]
    blocks: list[BlockSite]
    scans: list[ScanSite]
    # By position, the names of the arguments that could be donated too.
    donatable: Mapping[int, str]

    def options_to_keep_barriers(self) -> dict[str, str]:
        """Up to jax 0.10, a CPU's compiler removes barriers before it fuses and schedules."""
        if self.platform != "cpu":
            return {}
        name = "xla_disable_hlo_passes"
        passes = filter(None, [self.compiler_options.get(name), "cse_barrier_expander"])
        return {name: ",".join(passes)}

    def advice(self, change: Change) -> Advice:
        calling, settings = self.calling, change.settings
        lines: list[str] = []
        if change.compiler_options or settings:
            lines += setup_lines(calling)
        if DTYPE in settings:
            lines += cast_lines(calling, settings[DTYPE])
        if needs_new_jit(calling, change):
            jit = JitSettings(
                compiler_options={**self.compiler_options, **change.compiler_options},
                donated=settings.get(DONATE, calling.donated),
                matmul_precision=settings.get(PRECISION),
            )
            lines += jit_lines(calling, jit)
        return Advice("".join(f"{line}\n" for line in lines), *diff_of(change.edits))


def needs_new_jit(calling: CallingConvention, change: Change) -> bool:
    """A function that is only given other arrays can be called as before."""
    settings = set(change.settings)
    if calling.function:
        settings.discard(DTYPE)
    return bool(change.compiler_options or settings)
