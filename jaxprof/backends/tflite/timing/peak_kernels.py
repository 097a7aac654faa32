"""Has an agent time the small kernels that show what its machine can do."""

from collections.abc import Iterable, Sequence

from jaxprof.backends.tflite.timing import peak_models
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.faults import AgentFault, FaultKind

# A larger kernel gains nothing once a call takes this long.
_LONG_ENOUGH_S = 0.002
_COMPUTE_S, _MEMORY_S = 0.05, 0.02
# Past every cache. A larger kernel could take more memory than a board has.
_LARGEST = 2**26


class AgentKernels:
    least_size = 2**20

    def __init__(self, agent: Agent, identity: Sequence[object]) -> None:
        self._agent, self.identity = agent, identity

    def flops_per_s(self, dtype: str) -> float | None:
        if dtype not in ("float32", "int8"):
            return None
        series = peak_models.matmuls(dtype), peak_models.convolutions(dtype)
        return max(self._best_of(models, _COMPUTE_S, _LONG_ENOUGH_S) for models in series) or None

    def bytes_per_s(self, size: int) -> float | None:
        if size > _LARGEST:
            return None
        return self._best_of(peak_models.streams(size), _MEMORY_S, float("inf")) or None

    def _best_of(
        self, models: Iterable[peak_models.PeakModel], budget_s: float, enough_s: float
    ) -> float:
        best = 0.0
        for model in models:
            try:
                seconds = self._agent.ask("kernel", float, budget_s=budget_s, **model.request)
            except AgentFault as fault:
                if fault.kind not in (FaultKind.MODEL, FaultKind.OUT_OF_MEMORY) or fault.death:
                    raise
                break
            best = max(best, model.work / seconds if seconds > 1e-9 else 0)
            if seconds > enough_s:
                break
        return best
