"""The memory that importing a long job's trace takes, against the size of its file."""

import gzip
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.figure import Figure, folders, ratio_of
from benchmarks.processes import HERE, command, python
from jaxprof.protos import XSpace

_BYTES = 200_000_000
_RECORDED = HERE.parent / "tests" / "data"
_JOBS = {
    "a CPU's training steps": "training",
    "a CPU's long scans": "scan",
    "an H100's short calls": str(_RECORDED / "h100.xplane.pb.gz"),
    "an H200's command buffers": str(_RECORDED / "h200_command_buffer.xplane.pb.gz"),
}
# No two events of a real trace share these, unless they belong together.
_IDENTIFIERS = ("correlation_id", "run_id", "_p", "_c")


def large_traces() -> Iterator[Figure]:
    """A short real trace, with its events repeated until the file has 200 MB; three processes. The
    CPU's trace is recorded on the spot, and the GPUs' are in tests/data.
    """
    for (name, job), folder in zip(_JOBS.items(), folders(len(_JOBS)), strict=True):
        file = folder / "job.xplane.pb"
        python("-m", __name__, job, file, folder=folder)
        peaks = [command("import", file.name, folder=folder).peak_bytes for _ in range(3)]
        pairs = [(peak / 1e6, file.stat().st_size / 1e6) for peak in peaks]
        yield ratio_of(f"Peak memory of `import` / the file, {name}", pairs, 4, "MB")


def _record_on_cpu(job: str, folder: Path) -> bytes:
    import jax

    from benchmarks.chains import Chain, Recurrent

    model, x = Chain(40) if job == "training" else Recurrent(2000), jax.numpy.ones((8, 64))
    variables = jax.jit(model.init)(jax.random.key(0), x)

    def loss(variables: Any) -> Any:
        return jax.numpy.sum(jax.numpy.asarray(model.apply(variables, x)))

    step = jax.jit(jax.grad(loss) if job == "training" else loss)
    jax.block_until_ready(step(variables))
    with jax.profiler.trace(folder / "log"):
        for _ in range(10):
            jax.block_until_ready(step(variables))
    return next(folder.rglob("log/**/*.xplane.pb")).read_bytes()


def _prolonged(recorded: bytes) -> bytes:
    """Repeats all of a trace's events, as if its job had gone on."""
    space = XSpace.FromString(recorded)
    lines = [(plane, line, len(line.events)) for plane in space.planes for line in plane.lines]
    period = max(e.offset_ps + e.duration_ps for _, line, _ in lines for e in line.events)
    events = sum(count for _, _, count in lines)
    size, turns = sum(line.ByteSize() for _, line, _ in lines), 1
    while size < _BYTES:
        for plane, line, count in lines:
            unique = {e.key for e in plane.stat_metadata if e.value.name in _IDENTIFIERS}
            for original in line.events[:count]:
                event = line.events.add()
                event.CopyFrom(original)
                event.offset_ps += turns * period
                for stat in (stat for stat in event.stats if stat.metadata_id in unique):
                    kind = stat.WhichOneof("value")
                    setattr(stat, kind, (getattr(stat, kind) + turns * events) % 2**63)
                size += event.ByteSize() + 2  # with its tag and its length
        turns += 1
    return bytes(space.SerializeToString())


if __name__ == "__main__":
    job, file = sys.argv[1], Path(sys.argv[2])
    is_recorded = job.endswith(".gz")
    short = gzip.decompress(Path(job).read_bytes()) if is_recorded else None
    file.write_bytes(_prolonged(short or _record_on_cpu(job, file.parent)))
