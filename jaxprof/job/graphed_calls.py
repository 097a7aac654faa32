"""Names the kernels of a job's calls that ran in command buffers (CUDA graphs), which hide them.

As `layers` does, it takes the names from one call of the same program without command buffers.
"""

from collections.abc import Mapping, Sequence
from itertools import chain

from jaxprof.attribution.branch_legend import BranchLegend
from jaxprof.attribution.command_buffers import Legend
from jaxprof.attribution.events import Event, Trace
from jaxprof.attribution.hlo import Program
from jaxprof.errors import RunError
from jaxprof.job.twin_compiling import HIDDEN_KERNELS


def named_calls(
    windows: Sequence[Mapping[str, Sequence[Event]]], plain: Trace, program: Program
) -> list[list[Event]]:
    """Each window has the job's events by device, and `plain` that call. Raises RunError."""
    legends = {
        device: [event for event in events if event.module == program.name]
        for device, events in plain.events.items()
    }
    calls = []
    for window in windows:
        each = [_calls_of(events, legends.get(at, []), program) for at, events in window.items()]
        calls += [list(chain(*parts)) for parts in zip(*each, strict=False) if all(parts)]
    if not calls:
        raise RunError(HIDDEN_KERNELS)
    return calls


def _calls_of(
    events: Sequence[Event], plain: Sequence[Event], program: Program
) -> list[list[Event]]:
    """A window begins and ends between calls."""
    if not plain:
        return []
    legend, starts = Legend(plain), range(0, len(events), len(plain))
    calls = [legend.named(events[start : start + len(plain)]) for start in starts]
    has_branches = any(each.opcode == "conditional" for each in program.by_name.values())
    if has_branches and not all(calls):  # Those that fit would be the calls of only one branch.
        return BranchLegend(plain, program).calls_in(events)
    return calls
