"""`python -m benchmarks [NAME...]` prints figures as Markdown tables. Run nothing else.

Some take a choice of models, as in `tune_networks:vit,gpt`.
"""

import inspect
import platform
import sys
from collections.abc import Callable, Iterator
from importlib.metadata import version

from benchmarks.against import (
    against_busy,
    against_layer,
    against_slower,
    against_time,
    against_unchanged,
)
from benchmarks.captures import capture_time
from benchmarks.command_costs import agreement, memory, speed, start_up
from benchmarks.comparing import gate, reading, report
from benchmarks.compile_analysis import compile_analysis
from benchmarks.elsewhere import collecting, second_run_on_a_host, two_nodes
from benchmarks.figure import Figure
from benchmarks.in_model import accounting, backward, planted, second_column
from benchmarks.job_peers import JobPeer, job_peers
from benchmarks.job_sums import job_sums
from benchmarks.jobs import job_costs, job_shares, own_share, planted_job, step_overhead
from benchmarks.large_traces import large_traces
from benchmarks.largest import largest_batch
from benchmarks.long_calls import long_call
from benchmarks.many_runs import many_runs
from benchmarks.on_data import many_pictures, shipped_resnet
from benchmarks.on_gpu import GpuCase, on_gpu
from benchmarks.on_tflite import agent_memory, second_run, tflite_conversions, tflite_sums
from benchmarks.peers import Peer, peers
from benchmarks.real_program import bias, own_loop, shared_kernel, short_kernels
from benchmarks.refusals import long_csv, refusals
from benchmarks.resources import peaks, sweep, swept_weights, temporaries
from benchmarks.row_sums import row_sums, tflite_alone
from benchmarks.scaling import scaling
from benchmarks.script_steps import script_step, tuned_script
from benchmarks.sharding import more_devices, planted_resharding, sharded_steps
from benchmarks.shipped_files import distilgpt2_dynamic, minilm_dynamic
from benchmarks.slowdowns import slower_layer, slower_loader, unchanged_jobs
from benchmarks.sustained import sustained
from benchmarks.tflite_in_model import tflite_in_model, tflite_planted, tflite_second_column
from benchmarks.tune_peers import PeerGain, against_enzyme, against_tflite
from benchmarks.tune_speed import tune_backward, tune_decoding, tune_networks, tune_slow_models
from benchmarks.tuning import peak_buffers, tune_false_alarms, tune_outlier
from jaxprof.results.machine import cpu_name, usable_cores

BENCHMARKS: dict[str, Callable[..., Iterator[Figure | Peer | JobPeer | PeerGain | GpuCase]]] = {
    benchmark.__name__: benchmark
    for benchmark in (
        row_sums,
        accounting,
        bias,
        own_loop,
        shared_kernel,
        short_kernels,
        sharded_steps,
        planted_resharding,
        more_devices,
        step_overhead,
        own_share,
        job_costs,
        slower_loader,
        slower_layer,
        unchanged_jobs,
        planted_job,
        job_shares,
        job_sums,
        job_peers,
        capture_time,
        long_call,
        compile_analysis,
        script_step,
        tuned_script,
        backward,
        planted,
        peaks,
        temporaries,
        sweep,
        swept_weights,
        largest_batch,
        second_column,
        speed,
        agreement,
        scaling,
        memory,
        start_up,
        tflite_in_model,
        tflite_planted,
        tflite_second_column,
        tflite_sums,
        tflite_alone,
        tflite_conversions,
        minilm_dynamic,
        distilgpt2_dynamic,
        second_run,
        agent_memory,
        sustained,
        tune_slow_models,
        tune_networks,
        tune_backward,
        tune_decoding,
        against_enzyme,
        against_tflite,
        tune_false_alarms,
        tune_outlier,
        shipped_resnet,
        many_pictures,
        peak_buffers,
        second_run_on_a_host,
        two_nodes,
        collecting,
        gate,
        against_slower,
        against_busy,
        against_layer,
        against_unchanged,
        against_time,
        reading,
        large_traces,
        refusals,
        long_csv,
        many_runs,
        report,
        peers,
        on_gpu,
    )
}

# Those that docs/benchmarks.md begins with. All the others together take hours.
MAIN = ["peers", "job_peers", "row_sums", "own_loop", "gate"]

chosen = [text.partition(":") for text in sys.argv[1:] or MAIN]
for name, _, models in chosen:
    if name not in BENCHMARKS:
        sys.exit(f"Choose from: {', '.join(BENCHMARKS)}")
    if models and not inspect.signature(BENCHMARKS[name]).parameters:
        sys.exit(f"{name} takes no choice of models.")

print(
    f"{cpu_name()}, {usable_cores()} cores, Python {platform.python_version()}, "
    f"jax {version('jax')}, flax {version('flax')}"
)
heading = None
for name, _, models in chosen:
    for line in BENCHMARKS[name](*filter(None, models.split(","))):
        if line.heading != heading:
            print(f"\n{(heading := line.heading)}")
        print(f"| {' | '.join(line.cells())} |", flush=True)
