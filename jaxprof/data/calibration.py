"""The examples that a conversion is given. They are read once, into temporary files."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from jaxprof.data.array_files import ArrayFile
from jaxprof.data.columns import open_columns
from jaxprof.data.dataset import Dataset
from jaxprof.data.preprocessing import InputType
from jaxprof.results.profile import Notice

# Without --calibration, int8 is calibrated on so many examples of --data, and on half at most.
SAMPLE_SIZE = 100


@dataclass(frozen=True)
class CalibrationBatches:
    stacks: list[ArrayFile] = field(default_factory=list)  # for each of the first inputs
    digests: set[bytes] = field(default_factory=set)  # of each example of the first input
    preprocessing: str | None = None
    warnings: list[Notice] = field(default_factory=list)


class CalibrationData:
    """All of `given`, or with `sample_size` a fixed sample of it, which then came from --data."""

    def __init__(
        self, given: Sequence[Any] = (), preprocess: Any = None, sample_size: int | None = None
    ) -> None:
        self._given, self._preprocess, self._sample_size = given, preprocess, sample_size
        self.is_sample = sample_size is not None
        self._read: dict[tuple[InputType, ...], CalibrationBatches] = {}

    def __bool__(self) -> bool:
        return len(self._given) > 0

    def batches_for(self, inputs: Sequence[InputType]) -> CalibrationBatches:
        if (key := tuple(inputs)) not in self._read:
            self._read[key] = self._copy(inputs) if self else CalibrationBatches()
        return self._read[key]

    def _copy(self, inputs: Sequence[InputType]) -> CalibrationBatches:
        flag = "--data" if self.is_sample else "--calibration"
        columns = open_columns(self._given, self._preprocess, inputs, flag)
        # Files of --calibration may differ in length.
        datasets = [Dataset(columns)] if self.is_sample else [Dataset([x]) for x in columns]
        stacks, digests = [], set[bytes]()
        for dataset in datasets:
            files = [ArrayFile.empty(x.input.shape, x.input.dtype) for x in dataset.columns]
            batches = dataset.batches(range(dataset.count))
            if self._sample_size:
                most = min(self._sample_size, math.ceil(dataset.count / 2))
                batches = dataset.batches(dataset.shuffled(), most)
            for batch in batches:
                for file, array in zip(files, batch.arrays, strict=True):
                    file.append(array)
                if dataset is datasets[0]:
                    digests.update(batch.first_digests)
            stacks += files
        # Judging on --data reads all of it, and names its damaged pictures.
        warnings = [] if self.is_sample else [x for each in datasets for x in each.warnings()]
        preprocessing = next((x.preprocessing for x in columns if x.preprocessing), None)
        return CalibrationBatches(stacks, digests, preprocessing, warnings)
