"""Runs one process for each side, and hands out their turns."""

import os
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp

from jaxprof import turns
from jaxprof.against.side import Side, SideProcess, measure
from jaxprof.backends.protocol import Sharing
from jaxprof.backends.registry import RUNTIMES
from jaxprof.request import Request
from jaxprof.results.profile import Profile
from jaxprof.runner.plan import plan


def sharing_of(request: Request, scratch: Path) -> Sharing | None:
    """What lets two processes share all of the request's devices, if anything does."""
    found = Sharing()
    for spec in {spec.device: spec for spec in plan(request)}.values():
        if not (own := RUNTIMES[spec.runtime].sharing(spec, scratch)):
            return None
        found = Sharing(
            {**found.variables, **own.variables},
            {**found.variables_of_second, **own.variables_of_second},
            found.loads_in_turn or own.loads_in_turn,
        )
    return found


def one_after_the_other(sides: Sequence[Side], temporary: Path, deadline: float) -> list[Profile]:
    """For a device that has no room for two processes."""
    runs = []
    for side in sides:
        with closing(SideProcess(side, measure, temporary, deadline)) as process:
            runs.append(process.result("being loaded or measured"))
    return runs


def in_short_turns(
    sides: Sequence[Side], sharing: Sharing, temporary: Path, deadline: float
) -> list[Profile]:
    """While one side is timed, the other waits."""
    with ExitStack() as stack:
        players = []
        for side, own in zip(sides, ({}, sharing.variables_of_second), strict=True):
            shared = replace(side, variables={**side.variables, **sharing.variables, **own})
            players.append(_Player(shared, temporary, deadline, stack))
            if sharing.loads_in_turn:
                players[-1].listen()
        queue, starting_order = list(players), list(players)
        while queue := _after_listening(queue):
            _let_some_run(queue, starting_order, sharing.loads_in_turn)
        return [player.run for player in players if player.run]


def _after_listening(queue: list["_Player"]) -> list["_Player"]:
    """Waits until no player runs, and returns those that have not ended."""
    for player in queue:
        player.listen()
    return [player for player in queue if player.run is None]


def _let_some_run(
    queue: list["_Player"], starting_order: list["_Player"], loads_in_turn: bool
) -> None:
    """`queue` has the players that have not ended, with the one whose turn is next in front."""
    if all(player.state == turns.DONE for player in queue):
        for player in queue:
            player.release(turns.DONE)
            if loads_in_turn:  # It may go on to compile another case.
                player.listen()
        return
    if all(player.state in (turns.DONE, turns.ROUND_OVER) for player in queue):
        starting_order.reverse()  # Each side begins every other round.
        queue.sort(key=starting_order.index)
        for player in queue:
            player.state = turns.PAUSED
    player = next(each for each in queue if each.state == turns.PAUSED)
    player.release(turns.GO)
    queue.sort(key=lambda each: each is player)


class _Player:
    def __init__(self, side: Side, temporary: Path, deadline: float, stack: ExitStack) -> None:
        folder = Path(mkdtemp(dir=temporary))
        self._asking, self._answers = (
            _open_pipe(folder / name, stack) for name in (turns.ASKING, turns.ANSWERS)
        )
        side = replace(side, variables=side.variables | {turns.VARIABLE: str(folder)})
        self._process = SideProcess(side, measure, temporary, deadline)
        stack.callback(self._process.close)
        self._activity = "being loaded or compiled"
        self.state: bytes | None = None  # why it waits; None while it runs
        self.run: Profile | None = None

    def release(self, answer: bytes) -> None:
        self.state, self._activity = None, "being measured"
        os.write(self._answers, answer)

    def listen(self) -> None:
        """If it runs, waits until it pauses or ends."""
        if self.state is None and self.run is None:
            if self._process.has_ended_before([self._asking], self._activity):
                self.run = self._process.result(self._activity)
            else:
                self.state = os.read(self._asking, 1)


def _open_pipe(path: Path, stack: ExitStack) -> int:
    """Open for both directions, so that opening waits for nobody."""
    os.mkfifo(path)
    descriptor = os.open(path, os.O_RDWR)
    stack.callback(os.close, descriptor)
    return descriptor
