"""What a job asks Slurm for.

--sbatch comes first, then what the case needs, and then sbatch's own SBATCH_* variables.
"""

import os
import re
from collections.abc import Mapping, Sequence

from jaxprof.errors import RequestError
from jaxprof.hosts.slurm import NodeKind, Partition, count_in, gpus_in_gres

# By sbatch's long name for each. A switch has an empty value.
Options = dict[str, str]

_CPUS_PER_GPU = 4
_MOST_MEMORY_PER_GPU_MB = 64 * 1024
_USABLE_MEMORY = 0.9  # A node may keep some memory from all jobs.

# These decide what runs and where its results go, which jaxprof must know.
_OWN_OPTIONS = (
    *("array", "output", "error", "job-name", "wrap", "chdir", "wait", "quiet", "test-only"),
    *("requeue", "no-requeue", "nodes", "ntasks", "ntasks-per-node"),
)
_GPU_OPTIONS = ("gpus", "gpus-per-node", "gpus-per-socket", "gpus-per-task")
_CPU_OPTIONS = ("cpus-per-task", "cpus-per-gpu")
_MEMORY_OPTIONS = ("mem", "mem-per-cpu", "mem-per-gpu")
_MEMORY_VARIABLES = ("SBATCH_MEM_PER_NODE", "SBATCH_MEM_PER_CPU", "SBATCH_MEM_PER_GPU")
# sbatch would add these to jaxprof's options, since no option on its command line undoes them.
_IGNORED_VARIABLES = (
    *("SBATCH_ARRAY_INX", "SBATCH_WAIT", "SBATCH_ERROR", "SBATCH_REQUEUE", "SBATCH_SIGNAL"),
    *("SBATCH_GPUS", "SBATCH_GPUS_PER_NODE", "SBATCH_GPUS_PER_SOCKET", "SBATCH_GPUS_PER_TASK"),
    *("SBATCH_GRES", "SBATCH_CPUS_PER_GPU", "SBATCH_EXCLUSIVE"),
    # When jaxprof itself runs in an array's job, submitit would take these for the new job's own.
    *("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"),
)


def parse_options(given: Mapping[str, str]) -> Options:
    """Checks what --sbatch gave."""
    options = {}
    for text, value in given.items():
        name = text.removeprefix("--").replace("_", "-")
        if not re.fullmatch("[a-z][a-z-]+", name) or not value.isprintable() or "'" in value:
            fix = "Give one of sbatch's long options, as in --sbatch time=30 or --sbatch mem=32G."
            raise RequestError(f"Cannot read --sbatch '{text}={value}'.", fix)
        _refuse_own_option(name)
        options[name] = value
    return options


def _refuse_own_option(name: str) -> None:
    """sbatch takes any unambiguous start of an option's name."""
    cause = f"--sbatch cannot set {name}, which jaxprof sets itself."
    if "partition".startswith(name):
        raise RequestError(cause, "Name a partition as in --on slurm:gpu.")
    if any(own.startswith(name) for own in _OWN_OPTIONS):
        raise RequestError(cause, "Drop it.")
    if "clusters".startswith(name):
        raise RequestError(
            f"--sbatch cannot set {name}, since squeue would not look for the jobs there.",
            "Name the cluster in the variable SLURM_CLUSTERS, which every Slurm command reads.",
        )


def gpus_asked_for(given: Options) -> int | None:
    """How many GPUs --sbatch gives each job. None if it leaves that to jaxprof."""
    for name in _GPU_OPTIONS:
        if name in given:
            return sum(map(count_in, given[name].split(",")))
    return gpus_in_gres(given.get("gres", "")) or None


def with_devices(given: Options, gpus: int, nodes: Sequence[NodeKind]) -> Options:
    """Adds a job's GPUs and their share of the cores, or for a CPU case the whole node.

    Slurm gives a GPU to one job at a time, but all jobs on a node share its CPU's caches.
    """
    if not gpus:
        return given if "oversubscribe" in given else {"exclusive": ""} | given
    options = dict(given)
    if gpus_asked_for(given) is None:
        other_resources = [given["gres"]] if given.get("gres") else []
        options["gres"] = ",".join([f"gpu:{gpus}", *other_resources])
    if given.keys().isdisjoint(_CPU_OPTIONS):
        shares = [node.cpus * gpus // node.gpus for node in nodes if node.gpus >= gpus]
        options["cpus-per-task"] = str(max(min([_CPUS_PER_GPU * gpus, *shares]), 1))
    return options


def default_memory(options: Options, gpus: int, partition: Partition) -> Options:
    """The GPUs' share of a node's memory, or for a whole node all of it.

    Slurm's own default is often 1 GB, even for a job that has the node to itself. The result is
    empty if the user has chosen, or if the cluster gives memory by the GPU.
    """
    if _has_memory(options) or any(os.environ.get(name) for name in _MEMORY_VARIABLES):
        return {}
    if gpus:
        nodes = [node for node in partition.nodes if node.gpus >= gpus]
        if not nodes or partition.default_memory_per_gpu_mb:
            return {}
        bounds = [_most_memory_mb(node, gpus / node.gpus, partition) for node in nodes]
        bounds.append(_MOST_MEMORY_PER_GPU_MB * gpus)
    elif "exclusive" not in options or not partition.nodes:
        return {}
    elif partition.most_memory_mb or partition.most_memory_per_cpu_mb:
        bounds = [_most_memory_mb(node, 1.0, partition) for node in partition.nodes]
    else:
        return {"mem": "0"}  # All that the node has.
    return {"mem": f"{min(bounds)}M"} if min(bounds) else {}  # A cluster need not count memory.


def _most_memory_mb(node: NodeKind, share: float, partition: Partition) -> int:
    """Slurm may accept a job that asks for more than its partition allows, and never start it."""
    bounds = [int(_USABLE_MEMORY * node.memory_mb * share)]
    if partition.most_memory_mb:
        bounds.append(partition.most_memory_mb)
    if partition.most_memory_per_cpu_mb:
        bounds.append(partition.most_memory_per_cpu_mb * int(node.cpus * share))
    return min(bounds)


def as_arguments(options: Options) -> list[str]:
    return [f"--{name}={value}" if value else f"--{name}" for name, value in options.items()]


def environment_for(options: Options) -> dict[str, str]:
    """This process's variables, less those that would contradict the options."""
    ignored = set(_IGNORED_VARIABLES)
    if _has_memory(options):
        ignored.update(_MEMORY_VARIABLES)
    return {name: value for name, value in os.environ.items() if name not in ignored}


def _has_memory(options: Options) -> bool:
    return not options.keys().isdisjoint(_MEMORY_OPTIONS)
