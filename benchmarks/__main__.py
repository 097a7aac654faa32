"""`python -m benchmarks [NAME...]` prints the figures as a Markdown table. Run nothing else."""

import platform
import sys
from importlib.metadata import version

from benchmarks.figures import BENCHMARKS
from jaxprof.results.machine import cpu_name, usable_cores

names = sys.argv[1:] or list(BENCHMARKS)
if not set(names) <= set(BENCHMARKS):
    sys.exit(f"Choose from: {', '.join(BENCHMARKS)}")

print(
    f"{cpu_name()}, {usable_cores()} cores, Python {platform.python_version()}, "
    f"jax {version('jax')}, flax {version('flax')}\n"
)
print("| Figure | Measured | Target | Met | Detail |\n|:---|---:|---:|:---|:---|")
for name in names:
    for figure in BENCHMARKS[name]():
        met = "yes" if figure.ratio <= figure.target else "no"
        cells = [figure.name, f"{figure.ratio:.2f}", f"≤ {figure.target:g}", met, figure.detail]
        print(f"| {' | '.join(cells)} |", flush=True)
