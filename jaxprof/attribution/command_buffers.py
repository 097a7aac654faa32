"""Names the kernels of a command buffer (a CUDA graph), which a trace gives one name for all."""

from collections.abc import Sequence
from dataclasses import replace

from jaxprof.attribution.events import Event


def is_command_buffer(event: Event) -> bool:
    return event.hlo_op.startswith("command_buffer")


def needs_legend(call: Sequence[Event]) -> bool:
    """A CUDA graph's kernels have their own names only in a trace that saw the graph recorded."""
    return any(event.in_graph or is_command_buffer(event) for event in call)


class Legend:
    """One call of the same program without command buffers, in which each kernel has its name."""

    def __init__(self, plain: Sequence[Event]) -> None:
        self._plain, self._kernels = plain, list(map(kernel_of, plain))

    def fits(self, call: Sequence[Event]) -> bool:
        return list(map(kernel_of, call)) == self._kernels

    def named(self, call: Sequence[Event]) -> list[Event]:
        """The call's events, named. A call that does not fit gives none, and counts as lost."""
        if not self.fits(call):
            return []
        return [
            replace(plain, start=event.start, end=event.end, launched=event.launched)
            for event, plain in zip(call, self._plain, strict=True)
        ]


def kernel_of(event: Event) -> str | None:
    """The kernel's name, or None for a copy or a fill, which CUDA makes a kernel in a graph."""
    return None if event.is_copy or event.name.startswith(("memcpy", "memset")) else event.name
