"""The built-in networks on a GPU, where launches set the pace and where kernels do."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass

import jaxprof
from benchmarks.figure import folders, known
from benchmarks.processes import python
from jaxprof.backends.xla.devices import has_nvidia_driver
from jaxprof.results.profile import IDLE_ROW, LAYOUT_ROW, OTHER_ROW, Case
from jaxprof.sources.catalog import BUILT_INS


@dataclass(frozen=True)
class GpuCase:
    network: str
    case: Case

    heading = (
        "| Network | Batch | Whole model | Kernels | `(layout)` | `(other)` | `(idle)` "
        "| Rows against the model |\n|:---|---:|---:|---:|---:|---:|---:|---:|"
    )

    def cells(self) -> list[str]:
        case, by_name = self.case, {row.layer: row.in_model_ms for row in self.case.rows}
        brackets = [by_name[name] for name in (LAYOUT_ROW, OTHER_ROW, IDLE_ROW)]
        return [
            f"`{self.network}`",
            str(case.batch),
            *(f"{1000 * known(ms):,.0f}" for ms in (case.model_ms, case.busy_ms, *brackets)),
            f"{known(case.in_model_ms) / known(case.model_ms) - 1:+.1%}",
        ]


def on_gpu() -> Iterator[GpuCase]:
    if not has_nvidia_driver():
        print("on_gpu is left out: this machine has no NVIDIA driver.", file=sys.stderr)
        return
    for folder in folders(1):
        for network in BUILT_INS:
            arguments = ["layers", network, "--device", "gpu", "--batch", "1,128", "--no-alone"]
            python("-m", "jaxprof", *arguments, folder=folder, settings={"JAX_PLATFORMS": ""})
            for case in jaxprof.load(logdir=folder / "traces").cases:
                yield GpuCase(network, case)
