"""A machine with JAX, reached over SSH. Each task runs there in a fresh process."""

import base64
import pickle
import queue
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from jaxprof.cache_folder import folder_for_this_process
from jaxprof.errors import JaxprofError, RunError, plural
from jaxprof.hosts.faults import AgentFault, FaultKind, explain
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.reports.terminal.messages import say
from jaxprof.results.user_input import expand_user
from jaxprof.sources.files.file_states import FileState, FilesUsed, state_of
from jaxprof.sources.files.option_paths import ON_HOST, given_files
from jaxprof.sources.files.upload import ModelFiles
from jaxprof.sources.model_spec import ModelSpec
from jaxprof.workers.portable_model import make_portable
from jaxprof.workers.protocol import (
    Address,
    Failure,
    Lost,
    Missing,
    Place,
    Progress,
    Reply,
    Setup,
    Site,
    Task,
    prefixed,
)
from jaxprof.workers.serve import Finished, has_ended, read_message, serve

_RECONNECT_PAUSES_S = (0, 2, 5)
_MOST_LISTED = 20
# Every Python that jaxprof supports reads this one, whichever wrote it.
_PICKLE_PROTOCOL = 5


@dataclass(frozen=True)
class SshAddress(Address):
    FORMS = ("ssh://host",)
    HEEDS = frozenset({"remote_python", "send", "ssh_config", "board_python"})

    target: Target

    @classmethod
    def parse(cls, text: str) -> Self | None:
        target = Target.at(text)
        return cls(target) if target else None

    @property
    def label(self) -> str:
        return self.target.label

    @property
    def host_name(self) -> str | None:
        return self.target.host

    def open(self, setup: Setup) -> Place:
        return SshHost(self.target, setup)


ADDRESS = SshAddress


class SshHost(Place):
    def __init__(self, target: Target, setup: Setup) -> None:
        # A host imports this module too, and lacks the packages with which it is set up from here.
        from jaxprof.hosts.jax_host import JaxHost

        assert target.host
        config = setup.edge.ssh_config
        python = setup.remote.python_on(target.host) or setup.edge.board_python
        ssh = Ssh(expand_user(config) if config else None, python, "--remote-python")
        model = make_portable(setup.model, folder_for_this_process)
        self._target, self._stopped = target, threading.Event()
        self._host = JaxHost(target, ssh, model, setup.remote.send, setup.copy)
        _say_what_is_sent(self._host.files, target.label)

    def stop(self) -> None:
        self._stopped.set()
        self._host.close()

    def run(
        self, tasks: Sequence[Task[Reply]], progress: Progress
    ) -> Iterator[tuple[Task[Reply], Reply | Failure | Lost]]:
        for task in tasks:
            try:
                if not self._stopped.is_set():
                    self._connect()
                    for message in self._run(task, prefixed(f"{self._target.label}: ", progress)):
                        yield task, message
            except (JaxprofError, AgentFault) as error:
                if self._stopped.is_set():
                    return
                if isinstance(error, JaxprofError):
                    raise
                yield task, self._loss(error)

    def _loss(self, fault: AgentFault) -> Lost:
        """Raises JaxprofError for a fault that no later task would escape."""
        error = explain(self._target, fault)
        if not fault.is_transient:
            raise error from None
        return Lost(error.cause[0].lower() + error.cause[1:].removesuffix("."))

    def _connect(self) -> None:
        """A link that has just dropped may take a moment to come back."""
        for pause_s in _RECONNECT_PAUSES_S:
            try:
                self._stopped.wait(pause_s)
                return self._host.connect()
            except JaxprofError as error:
                cause = f"The connection was lost, and reconnecting failed. {error.cause}"
        raise RunError(cause, "When the host is back, --resume measures the rest.")

    def _run(self, task: Task[Reply], progress: Progress) -> Iterator[Reply | Failure]:
        """The agent is waited for in a thread, so that each reply is handed on at once."""
        news: queue.Queue[Reply | Failure | Finished | Exception | None] = queue.Queue()

        def job_of(model: ModelSpec, in_copy: ModelSpec | None) -> dict[str, str]:
            pickled = pickle.dumps((task, model, in_copy, self._target.host), _PICKLE_PROTOCOL)
            return {"task": base64.b64encode(pickled).decode()}

        def on_message(document: Any) -> None:
            news.put(read_message(task, document))

        def wait() -> None:
            try:
                self._host.run(f"{__name__}:{run_task.__name__}", job_of, on_message, progress)
            except Exception as error:
                news.put(error)
            news.put(None)

        threading.Thread(target=wait, daemon=True).start()
        latest: list[object] = []
        while (item := news.get()) is not None:
            if isinstance(item, Exception):
                raise item
            latest = [item]
            if not isinstance(item, Finished):
                yield item
        if not has_ended(latest):
            raise AgentFault(FaultKind.GARBLED, "it is truncated")

    def explain(self, failure: Failure) -> JaxprofError | KeyboardInterrupt:
        failure = failure.at(self._target.label)
        match failure.missing:
            case Missing.MODULE:
                hint = " If it is your own code, name its file or folder with --send."
            case Missing.FILE:
                hint = " If this machine has that file, name it with --send."
            case None:
                hint = ""
        return replace(failure, fix=failure.fix + hint).as_error()

    def files_as_here(self, used: FilesUsed) -> FilesUsed:
        """A host's copy of a file has a time of its own, and that of a folder may lack files."""
        copied = self._host.files.copied
        # What the model wrote to its copy of a file left this machine's as the model had read it.
        originals = {
            path: FileState(digest, modified=0.0)
            for path, digest in used.overwritten.items()
            if Path(path) in copied
        }
        read = {}
        for path, state in (used.read | originals).items():
            if path.startswith(ON_HOST):
                read[path] = state
            elif Path(path) in copied and (here := state_of(Path(path))):
                digest = state.digest if state.is_of_contents else here.digest
                read[path] = replace(state, digest=digest, modified=here.modified)
        written = [path for path in used.written if path not in originals]
        return replace(used, read=read, written=written)


def _say_what_is_sent(files: ModelFiles, where: str) -> None:
    def listing(names: list[str]) -> str:
        names = list(dict.fromkeys(names))
        more = len(names) - _MOST_LISTED
        return ", ".join(names[:_MOST_LISTED]) + (f" and {more:,} more" if more > 0 else "")

    def describe(path: Path, inside: list[Path]) -> str:
        count = "" if inside == [path] else f" ({plural(len(inside), 'file')})"
        return files.display(path) + count

    if sent := [describe(path, inside) for path, inside in files.data.items()]:
        say("note", f"Sending to {where}: {listing(sent)}.")
    if held := [f"{files.display(x)} ({why.value})" for x, why in files.held_back.items()]:
        advice = "If the model needs one of these, name it with --send."
        say("note", f"Not sent to {where}: {listing(held)}.", advice)


@dataclass(frozen=True)
class _HostSite(Site):
    host: str
    root: str  # the folder below which the host has the files that were sent to it

    @property
    def location(self) -> str:
        return self.host

    def path_of(self, path: str) -> Path:
        return Path(self.root + path)

    def files_for_sender(self, used: FilesUsed) -> FilesUsed:
        # The sender knows its inputs and weights, some of which it wrote only to send them.
        given = {str(file) for file in given_files(self.model) if file.is_relative_to(self.root)}
        return used.as_sent_from(self.root, given)


def run_task(job: Mapping[str, Any], write: Callable[[str], None], progress: Progress) -> None:
    """On the host, inside the agent. The host trusts this machine, which sent it all its code."""
    task, model, in_copy, host = pickle.loads(base64.b64decode(job["task"]))
    serve(task, _HostSite(model, host, job["root"], model_in_copy=in_copy), write, progress)
