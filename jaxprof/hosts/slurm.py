"""Slurm's own commands: what a cluster has, submitting jobs, their states, and cancelling."""

import os
import re
import shutil
import subprocess
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import Enum, auto
from importlib.util import find_spec
from pathlib import Path

from jaxprof.errors import RequestError, did_you_mean

_COMMAND_S = 60
# The options of the commands that list and cancel jobs. They would hide some of a run's jobs.
_FILTER_VARIABLES = ("SQUEUE_", "SCANCEL_", "SINFO_", "SCONTROL_")


class SlurmFailed(Exception):
    """A Slurm command failed. The message is its standard error."""


class Refusal(Enum):
    """Why sbatch did not take a submission."""

    ARRAY_TOO_LARGE = auto()  # MaxArraySize, or the scheduler's max_array_tasks
    TOO_MANY_JOBS = auto()  # a limit on the submitted jobs of a user, an account or a QOS
    QUEUE_FULL = auto()  # MaxJobCount, which is for the whole cluster
    OTHER = auto()


# sbatch exits with 1 whatever went wrong, so its words are all that tells these apart.
_QUEUE_FULL = re.compile("sleeping and retrying")
_REFUSALS = {
    Refusal.ARRAY_TOO_LARGE: re.compile("Invalid job array specification"),
    Refusal.TOO_MANY_JOBS: re.compile("(Max|Grp)SubmitJob"),
    Refusal.QUEUE_FULL: _QUEUE_FULL,
}


class Refused(SlurmFailed):
    """sbatch did not take a submission. The message is its standard error."""

    def __init__(self, message: str) -> None:
        super().__init__(message)
        kinds = (kind for kind, words in _REFUSALS.items() if words.search(message))
        self.kind = next(kinds, Refusal.OTHER)


@dataclass(frozen=True)
class JobState:
    state: str  # as squeue names it, such as PENDING
    reason: str
    node: str


@dataclass(frozen=True)
class NodeKind:
    """What each of some like nodes has."""

    cpus: int
    memory_mb: int
    gpus: int


@dataclass(frozen=True)
class Partition:
    """A partition's nodes, and the rules on a job's memory that it or its cluster sets."""

    nodes: Sequence[NodeKind]
    most_memory_mb: int | None
    most_memory_per_cpu_mb: int | None
    default_memory_per_gpu_mb: int | None


def check_cluster(partition: str | None, folder: Path) -> None:
    """`folder` will hold the jobs' files."""
    for command in ("sbatch", "squeue", "scancel", "sinfo"):
        if not shutil.which(command):
            raise RequestError(
                f"There is no {command} here, so this machine cannot use Slurm.",
                "Run jaxprof on the cluster's login node. For one server, use --on ssh://host.",
            )
    if not find_spec("submitit"):
        raise RequestError("--on slurm needs submitit.", 'Run: pip install "jaxprof[slurm]"')
    # sbatch and submitit replace patterns in a log's path.
    if not str(folder).isprintable() or set("%\\'\"") & set(str(folder)):
        cause = (
            f"Slurm cannot write logs to {folder}, as its path has a quote, %, \\ or a line break."
        )
        raise RequestError(cause, "Choose another folder with --logdir.")
    _check_is_one_cluster()
    known = sorted({name.removesuffix("*") for name, _ in _nodes()})
    for name in partition.split(",") if partition else ():
        if name not in known:
            fix = f"{did_you_mean(name, known)}Choose from: {', '.join(known)}."
            raise RequestError(f"Slurm has no partition '{name}'.", fix)


def _check_is_one_cluster() -> None:
    """Every command reads SLURM_CLUSTERS, but only sbatch reads SBATCH_CLUSTERS."""
    for_all = os.environ.get("SLURM_CLUSTERS", "")
    if "," in for_all or for_all.lower() == "all":
        raise RequestError(
            f"SLURM_CLUSTERS is '{for_all}', and jaxprof follows its jobs on only one cluster.",
            "Set it to one cluster, or unset it.",
        )
    for_sbatch = os.environ.get("SBATCH_CLUSTERS")
    if for_sbatch and for_sbatch != for_all:
        raise RequestError(
            f"SBATCH_CLUSTERS would send the jobs to '{for_sbatch}', where squeue would not look.",
            "Unset it, and name the cluster in SLURM_CLUSTERS, which every Slurm command reads.",
        )


def describe_partition(partition: str | None) -> Partition:
    """Takes a name, several with commas between them, or None for the default partition."""
    if partition:
        found = [(x, kind) for x, kind in _nodes() if x.removesuffix("*") in partition.split(",")]
    else:
        found = [(name, kind) for name, kind in _nodes() if name.endswith("*")]
    settings = ""
    with suppress(SlurmFailed):
        settings = _run("scontrol", "show", "config")
        for name in {name.removesuffix("*") for name, _ in found}:
            settings += _run("scontrol", "--all", "show", "partition", name)

    def lowest(setting: str) -> int | None:
        values = [int(text) for text in re.findall(rf"\b{setting} *= *(\d+)", settings)]
        return min(filter(None, values), default=None)  # 0 stands for no limit.

    return Partition(
        nodes=[kind for _, kind in found],
        most_memory_mb=lowest("MaxMemPerNode"),
        most_memory_per_cpu_mb=lowest("MaxMemPerCPU"),
        default_memory_per_gpu_mb=lowest("DefMemPerGPU"),
    )


def _nodes() -> list[tuple[str, NodeKind]]:
    """Each kind of node with the name of its partition, which for the default ends in a star."""
    try:
        rows = _table("sinfo", ["%P", "%c", "%m", "%G"], "--exact")
    except SlurmFailed as failure:
        cause = f"Slurm does not answer: {failure}"
        raise RequestError(cause, "Check that `sinfo` works.") from None
    return [
        (name, NodeKind(cpus=int(cpus), memory_mb=int(memory), gpus=gpus_in_gres(gres)))
        for name, cpus, memory, gres in rows
    ]


def gpus_in_gres(gres: str) -> int:
    """Counts the GPUs in a list of generic resources, such as `gpu:a100:4(S:0-1),scratch:10`."""
    resources = re.sub(r"\(.*?\)", "", gres).split(",")
    return sum(count_in(each) for each in resources if each.partition(":")[0] == "gpu")


def count_in(resource: str) -> int:
    """The count that ends a resource such as `a100:4`. Slurm takes 1 if there is none."""
    last = resource.rpartition(":")[2]
    return int(last) if last.isdecimal() else 1


def submit(script: str, options: Sequence[str], environment: Mapping[str, str]) -> str:
    """Returns the job's ID. Raises Refused.

    The options go on the command line. In the script, they would lose to SBATCH_* variables.
    """
    try:
        sbatch = subprocess.Popen(
            ["sbatch", "--parsable", *options, f"--wrap={script}"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=environment,
            text=True,
            errors="replace",
            start_new_session=True,  # Ctrl-C must not leave it unknown whether a job was made.
        )
    except OSError as error:
        raise Refused(str(error)) from None
    time_limit = threading.Timer(_COMMAND_S, sbatch.kill)
    time_limit.start()
    lines = []
    with sbatch:
        assert sbatch.stdout
        for line in sbatch.stdout:
            lines.append(line.strip())
            if _QUEUE_FULL.search(line):
                sbatch.kill()  # It would ask for the same again, for two minutes.
                break
    time_limit.cancel()
    for line in reversed(lines):
        if sbatch.returncode == 0 and (found := re.fullmatch(r"(\d+)(;\S+)?", line)):
            return found[1]
    raise Refused(" ".join(lines) or "sbatch gave no answer.")


def states_of(job_name: str) -> dict[str, JobState]:
    """By job ID. Slurm forgets a job some minutes after it has ended."""
    chosen = _own_jobs(), f"--name={job_name}", "--states=all"
    rows = _table("squeue", ["%i", "%T", "%N", "%r"], "--array", *chosen)
    return {job: JobState(state, reason, node) for job, state, node, reason in rows}


def user_has_jobs() -> bool:
    """Whether this user has any job that is queued or running, whatever submitted it."""
    return bool(_table("squeue", ["%i", "%T"], _own_jobs()))


def cancel(job_name: str) -> None:
    _run("scancel", _own_jobs(), f"--name={job_name}")


def cancel_job(job: str) -> None:
    _run("scancel", job)


def _own_jobs() -> str:
    return f"--user={os.getuid()}"  # $USER can be another's name, as after su.


def _table(command: str, columns: Sequence[str], *options: str) -> list[list[str]]:
    """Without --all, only root would see hidden partitions and the jobs in them."""
    text = _run(command, "--noheader", "--all", f"--format={'|'.join(columns)}", *options)
    rows = (line.strip().split("|", len(columns) - 1) for line in text.splitlines())
    return [row for row in rows if len(row) == len(columns)]


def _run(*command: str) -> str:
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(_FILTER_VARIABLES)
    }
    try:
        # In a session of its own, so that Ctrl-C does not end the command that cancels.
        done = subprocess.run(
            command,
            capture_output=True,
            env=environment,
            text=True,
            errors="replace",
            timeout=_COMMAND_S,
            start_new_session=True,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise SlurmFailed(str(error)) from None
    if done.returncode:
        raise SlurmFailed(done.stderr.strip().rpartition("\n")[2])
    return done.stdout
