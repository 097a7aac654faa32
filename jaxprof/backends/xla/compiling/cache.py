"""Keeps compiled layers between runs, in JAX's persistent cache, under jaxprof's own folder."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from jaxprof.cache_folder import cache_folder

MOST_BYTES = 512 * 2**20


@contextmanager
def caching_compilations() -> Iterator[None]:
    """Afterwards JAX's cache settings are the caller's again."""
    folder = cache_folder("xla")
    if folder is None:
        yield
        return
    settings = {
        "jax_compilation_cache_dir": str(folder),
        # By default JAX keeps only what took a second to compile, and few layers do.
        "jax_persistent_cache_min_compile_time_secs": 0,
        "jax_persistent_cache_min_entry_size_bytes": -1,
    }
    previous = {name: getattr(jax.config, name) for name in settings}
    with warnings.catch_warnings(record=True) as caught:
        warnings.filterwarnings("always", ".*persistent compilation cache")
        try:
            _configure(settings)
            yield
        finally:
            _configure(previous)

    # JAX recompiles for an entry that a killed run left half written, but never replaces it.
    is_damaged = False
    for warning in caught:
        if "persistent compilation cache" in str(warning.message):
            is_damaged = True
        else:
            warnings.showwarning(
                warning.message, warning.category, warning.filename, warning.lineno
            )
    trim(folder, 0 if is_damaged else MOST_BYTES)


def _configure(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        jax.config.update(name, value)
    compilation_cache.reset_cache()


def trim(folder: Path, most_bytes: int) -> None:
    """Removes the entries that were used longest ago, until the rest fit.

    JAX can trim its cache too, but reads the whole folder for each entry that it writes.
    """
    with suppress(OSError):  # Another run may be trimming too.
        entries = [(file.stat(), file) for file in folder.glob("*-cache")]
        kept = 0
        for status, file in sorted(entries, key=lambda entry: -entry[0].st_atime):
            kept += max(status.st_size, 1)
            if kept > most_bytes:
                file.unlink()
