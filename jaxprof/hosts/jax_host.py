"""A machine with JAX, reached over SSH: it is sent the model, and runs a function of jaxprof's."""

import json
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import chdir
from pathlib import Path
from typing import Any

from jaxprof.errors import RequestError
from jaxprof.hosts import missed_files, replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import File, take_turn, upload
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.hosts.packages import Packages
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.sources.files.option_paths import ON_HOST, local_path, with_paths
from jaxprof.sources.files.upload import ProjectCopy, files_of, files_with_copy
from jaxprof.sources.model_spec import ModelSpec

_LONGEST_MESSAGE = 2**29
# These change what the model computes. Others, such as XLA_FLAGS, are a machine's own, or secret.
_VARIABLES_OF_THE_PROGRAM = (
    "JAX_ENABLE_X64",
    "JAX_DEFAULT_MATMUL_PRECISION",
    "JAX_DEFAULT_PRNG_IMPL",
    "JAX_THREEFRY_PARTITIONABLE",
    "KERAS_BACKEND",
)


class JaxHost:
    def __init__(
        self,
        target: Target,
        ssh: Ssh,
        model: ModelSpec,
        extra: Sequence[str],
        copy: ProjectCopy | None = None,
    ) -> None:
        """Connects, and checks the host's Python. `extra` has further paths to send."""
        self.target, self._model, self._copy = target, model, copy
        self.files = files_with_copy(model, extra, copy) if copy else files_of(model, extra)
        self._contents = {path.as_posix(): File(path) for path in self.files.files}
        self._agent, self._is_fresh = Agent(target, ssh), True
        try:
            weights = os.fspath(model.weights) if model.weights_are_a_path else None
            self._packages = Packages.of(self._agent, weights)
        except BaseException as error:
            self.close()
            if isinstance(error, AgentFault):
                raise explain(target, error) from None
            raise

    def close(self) -> None:
        """Ends whatever runs on the host. May be called from any thread."""
        self._agent.close()

    def connect(self) -> None:
        """Each `run` needs a fresh process. Raises JaxprofError if the host cannot be reached."""
        if not self._is_fresh:
            self._agent.connect()
        self._is_fresh = True

    def run(
        self,
        entry: str,
        job_of: Callable[[ModelSpec, ModelSpec | None], Mapping[str, Any]],
        on_message: Callable[[Any], None],
        progress: Callable[[str, float], None],
    ) -> None:
        """Sends jaxprof and the model's files, and calls `entry`, a `module:function`, there.

        `job_of` is given the model and its copy's, with the host's paths. `on_message` is given
        each JSON message, with this machine's paths again, and raises ValueError for a message
        that makes no sense.

        Raises AgentFault, and RequestError if the model missed a file that this machine has.
        """

        def report(stage: str) -> None:
            progress(stage, 0.0)

        agent, here = self._agent, Path.cwd().as_posix()
        self._is_fresh = False
        take_turn(agent, report)
        runtimes = self._packages.install(report)
        upload(agent, self._contents, report)
        digests = {path: file.digest for path, file in self._contents.items()}
        folders = [folder.as_posix() for folder in self.files.folders]
        root = agent.ask("lay_out", str, files=digests, folder=here, others=folders)
        variables = {x: os.environ[x] for x in _VARIABLES_OF_THE_PROGRAM if x in os.environ}
        agent.ask("set_environment", object, variables=variables)
        as_typed: dict[str, str] = {}  # each path as the user gave it, by its path on the host

        def path_on_host(text: str, is_required: bool) -> str:
            path = local_path(text)
            if path and (is_required or path.as_posix() in self._contents):
                as_typed[root + path.as_posix()] = text
                return root + path.as_posix()
            text = text.removeprefix(ON_HOST)
            return f"~/{text}" if is_required and not text.startswith(("/", "~")) else text

        def deliver(document: Any) -> None:
            try:
                if not missed_files.check_report(document, self.files, self.target.label):
                    on_message(document)
            except RequestError:
                self.close()  # The host would go on to measure another model.
                raise

        parts: list[str] = []

        def on_news(news: replies.News) -> None:
            if news.part is None:
                return progress(f"{news.stage!s:.200}", min(news.progress, 1))
            parts.append(news.part)
            if sum(map(len, parts)) > _LONGEST_MESSAGE:
                raise ValueError("it is longer than any run")
            if news.is_last:
                text = _replace_paths("".join(parts), {**as_typed, root: ""})
                parts.clear()
                try:
                    deliver(json.loads(text))
                except RecursionError:
                    raise ValueError("it is nested too deeply") from None

        model, in_copy = with_paths(self._model, path_on_host), None
        if self._copy:
            with chdir(self._copy.folder):
                in_copy = with_paths(self._copy.model, path_on_host)
        agent.ask(
            "run",
            object,
            (replies.News, on_news),
            entry=f"{missed_files.__name__}:run_and_report",
            job={**job_of(model, in_copy), "root": root, "entry": entry},
            runtimes=runtimes,
            paths=[root + each.as_posix() for each in self.files.roots if self.files.modules],
            folder=root + here if self.files.modules else None,
        )


def _replace_paths(text: str, paths: Mapping[str, str]) -> str:
    """Replaces each key of `paths` by its value in JSON text, the longest first."""
    for old, new in sorted(paths.items(), key=lambda pair: -len(pair[0])):
        if old:
            text = text.replace(json.dumps(old)[1:-1], json.dumps(new)[1:-1])
    return text
