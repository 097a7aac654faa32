"""--data in two parts: one to search on, and one that only confirms what the search chose."""

import time
from collections.abc import Hashable, Iterator, Sequence, Set
from dataclasses import replace
from pathlib import Path

from jaxprof.backends.protocol import CaseSpec
from jaxprof.backends.tflite.deployable_cache import conversion_key
from jaxprof.backends.tflite.flatbuffer.interpreting import Runner
from jaxprof.backends.tflite.flatbuffer.model_file import Graph
from jaxprof.backends.tflite.judging import Call, Judge
from jaxprof.data.array_files import ArrayFile
from jaxprof.data.dataset import Batch
from jaxprof.errors import first_line
from jaxprof.results.profile import Case
from jaxprof.results.quality import Quality
from jaxprof.tuning.bench import Rejected, Unavailable, failure_clause

# Each candidate runs on all of the search's examples. Any more are better spent on confirming.
_MOST_TO_SEARCH = 2000
_MOST_KEPT_BYTES = 2 * 10**9
# A model is not judged if it is so many times as slow as the original, and would take this long.
_HOPELESS_TIMES, _LONG_S = 2, 10.0


class SplitData:
    def __init__(self, judge: Judge, calibrated: Set[bytes]) -> None:
        """`calibrated` has the digests of the examples that int8 is calibrated on."""
        self._judge, self._calibrated = judge, calibrated
        distinct: dict[bytes, int] = {}  # A copy of a searched example would be no new example.
        seen = set()
        for batch in judge.dataset.batches(judge.dataset.shuffled()):
            rows = zip(batch.indices, batch.digests, batch.first_digests, strict=True)
            for index, digest, first_digest in rows:
                distinct.setdefault(digest, index)
                if first_digest in calibrated:
                    seen.add(index)
        order = list(distinct.values())
        unseen = [index for index in order if index not in seen]
        count = min(max(len(order) // 2, len(order) - _MOST_TO_SEARCH), len(unseen))
        self.held_out = unseen[len(unseen) - count :]
        kept_back = set(self.held_out)
        rest = [index for index in order if index not in kept_back]
        self.searched = _KeptCalls(judge, rest[:_MOST_TO_SEARCH])
        self._confirming = _KeptCalls(judge, self.held_out)
        self._qualities: dict[Hashable, Quality] = {}
        self._original_s: float | None = None

    def quality_of(
        self, spec: CaseSpec, model: Path | bytes, graph: Graph, is_final: bool = False
    ) -> Quality:
        """Of the case's model: on the held-out examples if `is_final`, and if there are any.

        The first model to be judged is the original. Raises Unavailable for a very slow one.
        """
        is_final = is_final and bool(self.held_out)
        if (key := (is_final, conversion_key(spec))) not in self._qualities:
            if not is_final:
                self._check_speed(model, graph)
            calls = self._confirming if is_final else self.searched
            calibrated = self._calibrated if spec.quantize == "int8" else frozenset[bytes]()
            quality = self._judge.judge(model, graph, calls, calibrated)
            self._qualities[key] = replace(quality, is_held_out=is_final)
        return self._qualities[key]

    def add_to(self, case: Case, quality: Quality) -> Case:
        return self._judge.add_to(case, quality)

    def _check_speed(self, model: Path | bytes, graph: Graph) -> None:
        runner, inputs, times = Runner(model, graph), next(iter(self.searched)).inputs, []
        for _ in range(3):
            start = time.process_time()
            try:
                runner.run(inputs)
            except (RuntimeError, ValueError) as error:
                raise Rejected(failure_clause(first_line(error))) from None
            times.append(time.process_time() - start)
        self._original_s = self._original_s or min(times)
        all_s = min(times) * len(self.searched.indices) / self._judge.dataset.per_call
        if all_s > _LONG_S and min(times) > _HOPELESS_TIMES * self._original_s:
            raise Unavailable(
                f"it is {min(times) / self._original_s:.1f} times as slow as the original on this "
                "machine's CPU, so it was not evaluated"
            )


class _KeptCalls:
    """Calls that are made many times. As many as fit are kept on disk, with JAX's outputs."""

    def __init__(self, judge: Judge, indices: Sequence[int]) -> None:
        self._judge, self.indices = judge, indices
        self._batches: list[Batch] = []  # without their arrays
        self._fixed: list[object] = []
        self._columns: list[ArrayFile] = []
        self._references: list[ArrayFile] = []

    def __iter__(self) -> Iterator[Call]:
        for row, batch in enumerate(self._batches):
            arrays = [file[row] for file in self._columns]
            references = [file[row] for file in self._references]
            yield Call(replace(batch, arrays=arrays), [*arrays, *self._fixed], references)
        if rest := self.indices[sum(len(batch.indices) for batch in self._batches) :]:
            for call in self._judge.calls(rest):
                self._keep(call)
                yield call

    def _keep(self, call: Call) -> None:
        assert call.references is not None
        arrays = call.batch.arrays
        if not self._columns:
            self._columns = [ArrayFile.empty(x.shape, x.dtype) for x in arrays]
            self._references = [ArrayFile.empty(x.shape, x.dtype) for x in call.references]
            self._fixed = call.inputs[len(arrays) :]
        files = [*self._columns, *self._references]
        if (len(self._batches) + 1) * sum(file.row_bytes for file in files) <= _MOST_KEPT_BYTES:
            for file, array in zip(files, [*arrays, *call.references], strict=True):
                file.append(array)
            self._batches.append(replace(call.batch, arrays=[]))
