"""What a row, and a kernel, say of their communication."""

import math
from collections.abc import Container, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from jaxprof.attribution.credit import Credits, KernelCredit
from jaxprof.attribution.origins import Label
from jaxprof.attribution.tally import Exchange, KernelSource, Tally, collective_in
from jaxprof.results.communication import Collective
from jaxprof.results.profile import Row, total

# Below either limit, sharding a weight would free too little memory to be worth a finding.
_LARGE_BYTES, _LARGE_PART = 2**22, 0.05
_MOST_NAMED = 3


class Traffic(NamedTuple):
    """One row's communication. The fields have the same names in `Row`."""

    comm_ms: float
    comm_exposed_ms: float
    comm_wait_ms: float | None
    comm_bytes: int
    comm_estimated: bool


def traffic_of(
    row: Label | str, sent: Credits[Label], call: Tally, estimates: Container[KernelSource | None]
) -> Traffic:
    """`sent` has the collectives that the row has a part in."""
    own = [(credit.parts[row], call.exchanges[source]) for source, credit in sent.items()]
    wait_ms = total(None if x.wait_ms is None else part * x.wait_ms for part, x in own)
    return Traffic(
        comm_ms=round(sum(part * exchange.time_ms for part, exchange in own), 6),
        comm_exposed_ms=round(sum(c.parts[row] * call.times[s] for s, c in sent.items()), 6),
        comm_wait_ms=None if wait_ms is None else round(wait_ms, 6),
        comm_bytes=sum(
            credit.message_bytes.get(row, 0) * call.exchanges[source].messages
            for source, credit in sent.items()
        ),
        comm_estimated=any(s in estimates or len(c.parts) > 1 for s, c in sent.items()),
    )


def collective_of(
    source: KernelSource, credit: KernelCredit[Label], exchange: Exchange, mesh: Mapping[str, int]
) -> Collective:
    instruction = collective_in(source)
    assert instruction and instruction.message
    message = instruction.message
    return Collective(
        kind=message.kind,
        bytes=sum(message.sizes),
        devices=len(message.group) or (math.prod(mesh.values()) if mesh else None),
        axes=message.axes_in(mesh),
        time_ms=round(exchange.time_ms, 6),
        wait_ms=None if exchange.wait_ms is None else round(exchange.wait_ms, 6),
        undone_by=credit.undone_by.name if credit.undone_by else None,
    )


def with_silent_rows(rows: Sequence[Row]) -> list[Row]:
    """Gives zero communication to the rows in no collective. The trace must have lost no event."""
    none = Traffic(
        comm_ms=0.0, comm_exposed_ms=0.0, comm_wait_ms=0.0, comm_bytes=0, comm_estimated=False
    )._asdict()
    return [
        replace(row, **none, compute_estimated=row.in_model_estimated)
        if row.comm_ms is None
        else row
        for row in rows
    ]


def large_replicated_arrays(sizes: Mapping[str, int], all_bytes: int) -> dict[str, int]:
    """The largest replicated arrays. `all_bytes` is the size of all arguments on one device."""
    least = max(_LARGE_BYTES, _LARGE_PART * all_bytes)
    largest = sorted(sizes.items(), key=lambda pair: -pair[1])[:_MOST_NAMED]
    return {name: size for name, size in largest if size >= least}
