"""`jaxprof doctor`: what works here, and how to mend what does not."""

import os
import platform
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Any

from jaxprof.cache_folder import cache_folder
from jaxprof.cli.output import Output
from jaxprof.cli.view import INSTALL_TENSORBOARD, missing_for_tensorboard
from jaxprof.errors import RequestError, first_line
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.results.machine import installed_version, usable_cores
from jaxprof.results.store import RunStore
from jaxprof.version import __version__

if TYPE_CHECKING:
    from jaxprof.xla.devices import Device

_OK, _ABSENT, _WARNING, _FAILED = "ok", "absent", "warning", "failed"


@dataclass(frozen=True)
class _Check:
    check: str
    status: str
    detail: str
    fix: str = ""


def examine(device: str | None, store: RunStore, output: Output) -> None:
    """A device that is absent is a failure only if it was asked for."""
    checks = [_Check("jaxprof", _OK, f"{__version__} on Python {platform.python_version()}")]
    checks += _packages()
    if all(check.status != _FAILED for check in checks):
        checks += [*_devices(device), _cache()]
    checks += [_tensorboard(), _logdir(store), *_load()]

    columns = [
        Column("Check", [check.check for check in checks]),
        Column("Status", [check.status for check in checks]),
        Column("Detail", [f"{check.detail} {check.fix}".strip() for check in checks], wraps=True),
    ]
    records = [asdict(check) for check in checks]
    output.show_listing(Sheet(columns), list(records[0]), records)
    if failed := next((check for check in checks if check.status == _FAILED), None):
        raise RequestError(failed.detail, failed.fix)


def _packages() -> Iterator[_Check]:
    for package, module in (("jax", "jax"), ("flax", "flax.linen")):
        try:
            __import__(module)
        except Exception as error:  # A jaxlib that does not match raises more than ImportError.
            detail = f"Cannot import {package}: {first_line(error)}"
            yield _Check(package, _FAILED, detail, "Run: pip install --upgrade jax flax")
        else:
            yield _Check(package, _OK, str(installed_version(package)))
    if version := installed_version("equinox"):
        yield _Check("equinox", _OK, version)


def _devices(wanted: str | None) -> Iterator[_Check]:
    import jax
    import numpy as np

    from jaxprof.xla.devices import PLATFORMS, devices_of, find_device

    for name in PLATFORMS if wanted is None else [wanted]:
        try:
            devices = devices_of(name) if wanted is None else [find_device(name)]
        except RequestError as error:
            yield _Check(name, _ABSENT if wanted is None else _FAILED, error.cause, error.fix)
            continue
        for device in devices:
            try:
                # A convolution, since a GPU can have a working cuBLAS and a broken cuDNN.
                image = jax.device_put(np.ones((1, 1, 8, 8), "float32"), device.jax_device)
                jax.lax.conv(image, image, (1, 1), "SAME").block_until_ready()
            except RuntimeError as error:
                detail = f"{device.name} cannot run a convolution: {first_line(error)}"
                yield _Check(device.label, _FAILED, detail, "Reinstall JAX for this device.")
            else:
                yield _Check(device.label, _OK, f"{device.name} ran a test kernel.")
                yield _tracing(device, image)


def _tracing(device: "Device", array: Any) -> _Check:
    from jaxprof.xla.recorder import TracingError, recording

    name = f"{device.label} trace"
    try:
        with recording(device) as traced, traced.mark():
            (array + 1).block_until_ready()
        traced.calls()
    except TracingError as error:
        return _Check(name, _WARNING, f"No in-model times: {error.cause}", error.fix)
    return _Check(name, _OK, "The profiler sees its kernels.")


def _tensorboard() -> _Check:
    if missing := missing_for_tensorboard():
        detail = f"`jaxprof view` needs {' and '.join(missing)}."
        return _Check("tensorboard", _ABSENT, detail, INSTALL_TENSORBOARD)
    return _Check("tensorboard", _OK, f"with XProf {installed_version('xprof')}")


def _cache() -> _Check:
    if folder := cache_folder("xla"):
        return _Check("cache", _OK, str(folder.parent))
    detail = "There is nowhere to keep compiled layers, so every run compiles again."
    return _Check("cache", _WARNING, detail, "Set JAXPROF_CACHE_DIR to a folder you can write to.")


def _logdir(store: RunStore) -> _Check:
    try:
        store.check_writable()
    except RequestError as error:
        return _Check("log folder", _FAILED, error.cause, error.fix)
    return _Check("log folder", _OK, f"{store.logdir}, saved runs: {len(store.ids())}")


def _load() -> Iterator[_Check]:
    if hasattr(os, "getloadavg"):
        load, cores = os.getloadavg()[0], os.cpu_count() or usable_cores()
        detail = f"{load:.1f} of {cores} cores were busy in the last minute."
        if load > cores / 2:
            yield _Check("load", _WARNING, detail, "Close other programs before you measure.")
        else:
            yield _Check("load", _OK, detail)
