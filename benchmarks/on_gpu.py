"""The built-in networks on a GPU, where launches set the pace and where kernels do.

As a part of `make gpu-check`, it takes FOLDER [--stand-in].
"""

import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from pathlib import Path

import jaxprof
from benchmarks.figure import known
from benchmarks.gpu_traces import save_for_tests
from benchmarks.processes import test_support
from jaxprof.analysis.difference import interval
from jaxprof.backends.xla.devices import has_nvidia_driver
from jaxprof.results.profile import OVERHEAD_ROWS, Profile
from jaxprof.sources.catalog import BUILT_INS

BATCHES, TARGET = (1, 128), 0.05
_KEPT_RUN = "tinyyolo"


@dataclass(frozen=True)
class GpuCase:
    run: Profile

    heading = (
        "| Network | Batch | Whole model | Kernels | `(layout)` | `(other)` | `(idle)` | `(call)` "
        "| Rows against the model | Interval | Met | Warnings |\n|:---|"
        + "---:|" * 9
        + ":---|:---|"
    )

    @property
    def is_met(self) -> bool:
        return abs(known(self.run.cases[0].excess)) <= TARGET

    def cells(self) -> list[str]:
        (case,) = self.run.cases
        by_name = {row.layer: row.in_model_ms for row in case.rows}
        times = [case.model_ms, case.busy_ms, *(by_name[name] for name in OVERHEAD_ROWS)]
        return [
            f"`{self.run.model}`",
            str(case.batch),
            *(f"{1000 * known(ms):,.0f}" for ms in times),
            f"{known(case.excess):+.1%}",
            " to ".join(f"{bound:+.1%}" for bound in interval(case) or ()),
            "yes" if self.is_met else "no",
            ", ".join(warning.code for warning in case.warnings),
        ]


def _measured(network: str, batch: int) -> GpuCase:
    return GpuCase(jaxprof.profile(network, device="gpu", batch=batch, alone=False, save=False))


def on_gpu() -> Iterator[GpuCase]:
    if not has_nvidia_driver():
        print("on_gpu is left out: this machine has no NVIDIA driver.", file=sys.stderr)
        return
    for network, batch in product(BUILT_INS, BATCHES):
        yield _measured(network, batch)


def main(folder: Path, stand_in: bool) -> bool:
    """Writes each figure as it comes, since it may be stopped. Returns whether all were met."""
    cases, all_met = list(product(BUILT_INS, BATCHES)), True
    if stand_in:
        test_support("stand_in").as_gpu(setattr)
        cases = list(product(["squeezenet", _KEPT_RUN], (1, 2)))
    with (folder / "figures.md").open("w", buffering=1) as figures:
        for network, batch in cases:
            try:
                found = _measured(network, batch)
                if not figures.tell():
                    facts = [
                        found.run.cases[0].device_name,
                        *map(" ".join, found.run.versions.items()),
                    ]
                    print(f"{', '.join(map(str, facts))}. Times are in µs.\n", file=figures)
                    print(found.heading, file=figures)
                print(f"| {' | '.join(found.cells())} |", file=figures)
            except Exception:
                print(f"{network} at batch {batch} failed:\n{traceback.format_exc()}")
                all_met = False
                continue
            print(found.run.render(top=5))
            if not (found.is_met or stand_in):  # A GPU's method does not fit a CPU's times.
                print(f"{network} at batch {batch} misses the model by more than {TARGET:.0%}.")
                all_met = False
            if (network, batch) == (_KEPT_RUN, 1):
                save_for_tests(folder / f"{network}.json.gz", found.run.render("json").encode())
    return all_met


if __name__ == "__main__":
    sys.exit(not main(Path(sys.argv[1]), "--stand-in" in sys.argv))
