"""Records small traces on a GPU, to become test files. Takes FOLDER."""

import gzip
import socket
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from benchmarks import programs
from benchmarks.processes import HERE


def save_for_tests(file: Path, content: bytes) -> None:
    """Blanks this machine's name and paths. Their lengths stay, or a protobuf would break."""
    private = [HERE.resolve().parent, Path.cwd(), sys.prefix, sys.base_prefix, Path.home()]
    for text in sorted([*map(str, private), socket.gethostname()], key=len, reverse=True):
        if len(text) > len("/usr"):  # A shorter one could be part of anything.
            content = content.replace(text.encode(), b"x" * len(text.encode()))
    file.write_bytes(gzip.compress(content))


def _trace_of(function: Any, arguments: Sequence[Any], warm_calls: int) -> bytes:
    def call() -> None:
        jax.block_until_ready(function(*jax.tree.map(jax.numpy.copy, arguments)))

    function.lower(*arguments).compile()
    for _ in range(warm_calls):
        call()
    options = jax.profiler.ProfileOptions()
    options.python_tracer_level = 0
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder, profiler_options=options):
            for _ in range(4):
                call()
        return next(Path(folder).rglob("*.xplane.pb")).read_bytes()


def main(folder: Path) -> None:
    # Without warm calls, a trace sees its command buffer being recorded.
    for name, program, warm_calls in (
        ("command_buffer_recorded", programs.short_model(), 0),
        ("while_loop", programs.sampler(tokens=4), 3),
    ):
        trace = _trace_of(program.function, program.arguments, warm_calls)
        save_for_tests(folder / f"{name}.xplane.pb.gz", trace)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
