"""Writes the converted model that a search chose: to the file of --emit, or else beside its run."""

from dataclasses import replace
from pathlib import Path

from jaxprof.results.store import RunStore
from jaxprof.results.tuning import Tuning
from jaxprof.streams import cannot_write
from jaxprof.whole_files import write_whole

_BESIDE_THE_RUN = "model.tflite"


def with_model_file(result: Tuning, file: Path | None, store: RunStore) -> Tuning:
    """`result.model_file` comes as the file that was measured, which is in the cache."""
    if not result.model_file:
        return result
    measured, run = Path(result.model_file), result.tuned or result.original
    result = replace(result, model_file=None)
    if file:
        try:
            write_whole(file, measured)
            return replace(result, model_file=str(file), is_emitted=True)
        except OSError as error:
            result = replace(result, emit_failure=cannot_write(file, error).cause)
    if run.id and (file or result.min_agreement):
        saved = store.folder(run.id) / _BESIDE_THE_RUN
        try:
            write_whole(saved, measured)
        except OSError as error:
            return replace(result, emit_failure=cannot_write(saved, error).cause)
        return replace(result, model_file=str(saved))
    return result
