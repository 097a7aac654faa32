"""`python -m benchmarks [NAME...]` prints the figures as a Markdown table. Run nothing else."""

import platform
import sys
from importlib.metadata import version

from benchmarks.command_costs import agreement, memory, scaling, speed, start_up
from benchmarks.comparing import gate, reading, report
from benchmarks.in_model import accounting, backward, planted, second_column
from benchmarks.on_tflite import agent_memory, second_run, tflite_conversions, tflite_sums
from benchmarks.resources import peaks, sweep, temporaries
from jaxprof.results.machine import cpu_name, usable_cores

BENCHMARKS = {
    benchmark.__name__: benchmark
    for benchmark in (
        accounting,
        backward,
        planted,
        peaks,
        temporaries,
        sweep,
        second_column,
        speed,
        agreement,
        scaling,
        memory,
        start_up,
        tflite_sums,
        tflite_conversions,
        second_run,
        agent_memory,
        gate,
        reading,
        report,
    )
}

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
        digits = 0 if isinstance(figure.ratio, int) else 3 if figure.target < 1 else 2
        cells = [
            figure.name,
            f"{figure.ratio:.{digits}f}",
            f"≤ {figure.target:g}",
            met,
            figure.detail,
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
