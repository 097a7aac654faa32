"""`--on ssh://host`: measures XLA's cases there, in one process for all or for each repeat."""

import queue
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from jaxprof.backends.protocol import CaseSpec, Progress
from jaxprof.cache_folder import folder_for_this_process
from jaxprof.errors import JaxprofError, RunError, plural
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.hosts.jax_host import JaxHost
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.reports.terminal.messages import say
from jaxprof.request import Request
from jaxprof.results.paths import expanded
from jaxprof.runner.executors.protocol import Outcome, Share
from jaxprof.runner.executors.sweep import prefixed
from jaxprof.runner.travelling import message_of, request_text, share_text, with_arrays_in_files
from jaxprof.sources.file_states import FileState, state_of
from jaxprof.sources.model_files import ModelFiles
from jaxprof.sources.named_files import ON_HOST, shortened

_ATTEMPTS = 2
# Another attempt may go better after these. A full disk, say, ends the host's cases.
_PASSING = ("closed", "silent", "killed", "died", "memory", "damaged", "garbled", "request")
_RECONNECT_PAUSES_S = (0, 2, 5)
_MOST_LISTED = 20


def connected(place: str, request: Request) -> JaxHost:
    target, config = Target.at(place), request.edge.ssh_config
    assert target and target.host
    python = request.remote.python_on(target.host) or request.edge.board_python
    ssh = Ssh(expanded(config) if config else None, python, "--remote-python")
    model = with_arrays_in_files(request.model, folder_for_this_process)
    request_text(request, model, ())  # It refuses what cannot be sent.
    host = JaxHost(target, ssh, model, request.remote.extra_files)
    _say_what_is_sent(host.files, target.label)
    return host


def _say_what_is_sent(files: ModelFiles, where: str) -> None:
    def listing(names: list[str]) -> str:
        more = len(names) - _MOST_LISTED
        return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")

    def described(path: Path, inside: list[Path]) -> str:
        count = "" if inside == [path] else f" ({plural(len(inside), 'file')})"
        return shortened(path) + count

    if sent := [described(path, inside) for path, inside in files.data.items()]:
        say("note", f"Sending to {where}: {listing(sent)}.")
    if held := [f"{shortened(path)} ({why.value})" for path, why in files.held_back.items()]:
        advice = "If the model needs one of these, name it with --send."
        say("note", f"Held back from {where}: {listing(held)}.", advice)


def _with_files_as_here(outcome: Outcome, sent: ModelFiles) -> Outcome:
    """A host's copy of a file has a time of its own, and its copy of a folder may lack files."""
    if not (outcome.model and (used := outcome.model.files)):
        return outcome
    # What the model wrote to its copy of a file left this machine's as the model had read it.
    originals = {
        path: FileState(digest, modified=0.0)
        for path, digest in used.overwritten.items()
        if Path(path) in sent.copied
    }
    read = {}
    for path, state in (used.read | originals).items():
        if path.startswith(ON_HOST):
            read[path] = state
        elif Path(path) in sent.copied and (here := state_of(Path(path))):
            digest = state.digest if state.is_of_contents else here.digest
            read[path] = replace(state, digest=digest, modified=here.modified)
    written = [path for path in used.written if path not in originals]
    files = replace(used, read=read, written=written)
    return replace(outcome, model=replace(outcome.model, files=files))


class OverSsh:
    def __init__(
        self, place: str, request: Request, specs: Sequence[CaseSpec], share: Share
    ) -> None:
        self._request, self._specs, self._share = request, specs, share.split(len(specs))
        self._host, self._stopped = connected(place, request), threading.Event()

    def stop(self) -> None:
        self._stopped.set()
        self._host.close()

    def outcomes(self, progress: Progress) -> Iterator[Outcome]:
        specs, count = list(self._specs), self._request.repeat
        for number in range(1, count + 1):
            stage = f"{self._host.target.label}: " + f"Process {number} of {count}: " * (count > 1)
            for outcome in self._in_a_process(list(specs), prefixed(stage, progress)):
                yield outcome
                if outcome.lost:
                    specs.remove(outcome.spec)
                elif outcome.failure:
                    specs = [spec for spec in specs if spec.device != outcome.spec.device]

    def _in_a_process(self, specs: list[CaseSpec], progress: Progress) -> Iterator[Outcome]:
        """If the process or the link is lost, another goes on from the case in hand."""
        losses: Counter[CaseSpec] = Counter()
        while specs and not self._stopped.is_set():
            try:
                self._connect()
                # The loss may have come from tracing a later case, so a retry has only its own.
                some = specs[:1] if losses[specs[0]] else list(specs)
                for outcome in self._measured(some, progress):
                    ended = [
                        x for x in specs if outcome.failure and x.device == outcome.spec.device
                    ]
                    specs[:] = [x for x in specs if x not in (outcome.spec, *ended)]
                    yield outcome
                if some[0] in specs:
                    raise AgentFault("garbled", "it lacks a case")
            except JaxprofError as error:
                yield from [Outcome(specs[0], failure=error)] * (not self._stopped.is_set())
                return
            except AgentFault as fault:
                why = explain(self._host.target, fault)
                if not specs or self._stopped.is_set():
                    return
                if fault.kind not in _PASSING:
                    yield Outcome(specs[0], failure=why)
                    return
                losses[specs[0]] += 1
                if losses[specs[0]] == _ATTEMPTS:
                    reason = why.cause[0].lower() + why.cause[1:].removesuffix(".")
                    yield Outcome(specs.pop(0), lost=reason)

    def _connect(self) -> None:
        """A link that has just dropped may take a moment to come back."""
        for pause_s in _RECONNECT_PAUSES_S:
            try:
                self._stopped.wait(pause_s)
                return self._host.connect()
            except JaxprofError as error:
                cause = f"The connection was lost, and cannot be made again. {error.cause}"
        raise RunError(cause, "When the host is back, --resume measures the rest.")

    def _measured(self, specs: Sequence[CaseSpec], progress: Progress) -> Iterator[Outcome]:
        """The agent's reply is waited for in a thread, so that each case is handed on at once."""
        target, by_key = self._host.target, {spec.key: spec for spec in specs}
        news: queue.Queue[Outcome | Exception | None] = queue.Queue()

        def job_of(model: Any) -> dict[str, Any]:
            text = request_text(self._request, model, specs)
            return {"request": text, "keys": list(by_key), "share": share_text(self._share)}

        def keep(document: Any) -> None:
            outcome = message_of(document).outcome(by_key, target.host, target.label)
            news.put(_with_files_as_here(outcome, self._host.files))

        def wait() -> None:
            try:
                self._host.run("jaxprof.runner.serving:measure", job_of, keep, progress)
            except Exception as error:
                news.put(error)
            news.put(None)

        threading.Thread(target=wait, daemon=True).start()
        while item := news.get():
            if isinstance(item, Exception):
                raise item
            yield item
