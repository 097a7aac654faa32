"""For each runtime, the bench and the experiments that `tune` uses.

They are named, and not imported, since a bench needs JAX and is opened in another process.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.tuning.bench import Bench

if TYPE_CHECKING:
    from jaxprof.tuning.search import Experiment


@dataclass(frozen=True)
class Tuner:
    package: str  # It has `bench.open_bench`, and a module for each experiment.
    experiments: Sequence[str]  # in the order for meeting limits, and for equal stakes
    # The groups of those that build on each other, and so share a cluster's job.
    together: Sequence[Sequence[str]] = ()
    can_emit: bool = False  # Its advice has a module for --emit.
    file_suffix: str | None = None  # of the converted models that it can write with --emit

    def open_bench(self, spec: CaseSpec, progress: Progress) -> Bench:
        open_bench = pkgutil.resolve_name(f"{self.package}.bench:open_bench")
        bench: Bench = open_bench(spec, spec.measuring.sampling, progress)
        return bench

    def experiment(self, name: str) -> "Experiment":
        return importlib.import_module(f"{self.package}.{name}")

    def groups(self) -> list[Sequence[str]]:
        """The experiments, in the smallest groups that can run apart."""
        grouped = {name for group in self.together for name in group}
        return [*self.together, *([name] for name in self.experiments if name not in grouped)]


TUNERS = {
    "xla": Tuner(
        "jaxprof.tuning.xla",
        (
            *("donation", "remat", "rules", "compiler_options", "fusion", "scans", "precision"),
            "rules_with_options",
        ),
        # Remat builds on what donation saved, and rules and options depend on each other.
        together=(("donation", "remat"), ("rules", "compiler_options", "rules_with_options")),
        can_emit=True,
    ),
    "tflite": Tuner(
        "jaxprof.tuning.tflite",
        ("quantization", "rules", "threads", "accelerator"),
        file_suffix=".tflite",
    ),
}
