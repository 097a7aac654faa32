"""Has an agent import a TFLite runtime, and brings one to a board that has none."""

from jaxprof.backends.tflite.runtime import INSTALL_EDGE
from jaxprof.backends.tflite.timing import wheels
from jaxprof.errors import RequestError
from jaxprof.hosts import replies
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import Report, take_turn, unpack
from jaxprof.hosts.faults import AgentFault, FaultKind
from jaxprof.hosts.wheels import Wheels

_RUNTIMES = ("ai_edge_litert", "tflite_runtime")


class RuntimeSetup:
    def __init__(self, agent: Agent, report: Report) -> None:
        self._agent, self._report = agent, report
        self.rejected: list[str] = []  # the runtimes that did not import, and why

    def import_runtime(self, description: replies.Description, may_install: bool) -> str | None:
        """Returns the runtime's name and version, or None if one fits but is not installed yet."""
        platform, has_numpy = self._agent.platform, "numpy" in description.packages
        for package in _RUNTIMES:
            if package not in description.packages:
                continue
            if name := self._import(package, None, may_install):
                return name
        target = self._agent.target
        choices = wheels.fitting(platform, has_numpy) if target.host else []
        for choice in choices:
            if not self._agent.ask("has_runtime", bool, name=choice.name):
                if not may_install:
                    return None
                self._install(choice)
            if name := self._import(choice.package, choice.name, may_install):
                return name
        reasons = "".join(f" {reason}." for reason in self.rejected)
        if not target.host:
            raise RequestError(f"There is no working TFLite runtime here.{reasons}", INSTALL_EDGE)
        raise RequestError(
            f"{target.label} has no working TFLite runtime, and no wheel fits its Python "
            f"{platform.python} on {platform.machine}.{reasons}",
            wheels.what_to_install(platform, has_numpy),
        )

    def has_gpu_runtime(self, description: replies.Description) -> bool:
        agent, choice = self._agent, wheels.for_gpu(self._agent.platform)
        if description.litert == wheels.GPU_VERSION:
            return True
        return bool(
            choice and agent.target.host and agent.ask("has_runtime", bool, name=choice.name)
        )

    def import_gpu_runtime(self, description: replies.Description, has_turn: bool) -> str:
        """Returns the runtime's name and version. A wheel is known to fit the machine."""
        agent, choice = self._agent, wheels.for_gpu(self._agent.platform)
        assert choice
        if description.litert == wheels.GPU_VERSION:
            name = self._import(choice.package, None, has_turn)
        elif agent.target.host:
            if not self.has_gpu_runtime(description):
                self._install(choice)
            name = self._import(choice.package, choice.name, has_turn)
        else:
            self._report("Setting up a runtime")
            name = self._import(choice.package, None, has_turn, str(choice.unpack_here()))
        if name is None:
            cause = f"The GPU's runtime does not work on {agent.target.name}. {self.rejected[-1]}."
            raise RequestError(cause, "It needs a newer system. Or use --accelerator cpu.")
        return name

    def _install(self, choice: Wheels) -> None:
        self._report("Setting up a runtime")
        unpack(self._agent, choice.name, choice.download(), self._report)

    def _import(
        self, package: str, name: str | None, has_turn: bool, folder: str | None = None
    ) -> str | None:
        """Returns the runtime's name and version, or None after noting why it failed."""
        try:
            return self._agent.ask("import_runtime", str, package=package, name=name, folder=folder)
        except AgentFault as fault:
            if fault.kind not in (FaultKind.IMPORT, FaultKind.DIED):
                raise
            reason = fault.detail.strip().rpartition("\n")[2].removesuffix(".")
            self.rejected.append(f"{name or package} does not import: {reason:.200}")
        self._agent.connect()  # What was half imported cannot be taken back.
        if has_turn:
            take_turn(self._agent, self._report)
        return None
