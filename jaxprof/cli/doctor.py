"""`jaxprof doctor`: what works here, and how to fix what does not."""

import os
import platform
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from jaxprof.backends.registry import unknown_device
from jaxprof.backends.tflite.runtime import INSTALL_EDGE, target_of
from jaxprof.backends.xla.runtime import PLATFORMS, label_of
from jaxprof.cache_folder import cache_folder
from jaxprof.cli.board_checks import board_checks
from jaxprof.cli.checks import ABSENT, FAILED, OK, WARNING, Check
from jaxprof.cli.output import Output
from jaxprof.cli.view import INSTALL_TENSORBOARD, missing_for_tensorboard
from jaxprof.errors import RequestError, first_line
from jaxprof.hosts.ssh import Ssh
from jaxprof.reports.sheet import Column, Sheet
from jaxprof.results.machine import installed_version, usable_cores
from jaxprof.results.store import RunStore
from jaxprof.version import __version__

if TYPE_CHECKING:
    from jaxprof.backends.xla.devices import Device


def examine(device: str | None, ssh: Ssh, store: RunStore, output: Output) -> None:
    """A device that is absent is a failure only if it was asked for."""
    checks = [Check("jaxprof", OK, f"{__version__} on Python {platform.python_version()}")]
    if device and (target := target_of(device)):
        checks += [_converter(), *board_checks(target, ssh)]
    else:
        checks += _packages()
        if all(check.status != FAILED for check in checks):
            checks += [*_devices(device), _cache()]
        checks += [_converter(), _tensorboard(), _logdir(store), *_load()]

    columns = [
        Column("Check", [check.check for check in checks]),
        Column("Status", [check.status for check in checks]),
        Column("Detail", [f"{check.detail} {check.fix}".strip() for check in checks], wraps=True),
    ]
    records = [asdict(check) for check in checks]
    output.show_listing(Sheet(columns), list(records[0]), records)
    if failed := next((check for check in checks if check.status == FAILED), None):
        raise RequestError(failed.detail, failed.fix)


def _packages() -> Iterator[Check]:
    for package, module in (("jax", "jax"), ("flax", "flax.linen")):
        try:
            __import__(module)
        except Exception as error:  # A jaxlib that does not match raises more than ImportError.
            detail = f"Cannot import {package}: {first_line(error)}"
            yield Check(package, FAILED, detail, "Run: pip install --upgrade jax flax")
        else:
            yield Check(package, OK, str(installed_version(package)))
    if version := installed_version("equinox"):
        yield Check("equinox", OK, version)


def _devices(wanted: str | None) -> Iterator[Check]:
    import jax
    import numpy as np

    from jaxprof.backends.xla.devices import devices_of, find_device

    for name in PLATFORMS if wanted is None else [wanted]:
        try:
            if not (label := label_of(name)):
                raise unknown_device(name)
            devices = devices_of(name) if wanted is None else [find_device(label)]
        except RequestError as error:
            yield Check(name, ABSENT if wanted is None else FAILED, error.cause, error.fix)
            continue
        for device in devices:
            try:
                # A convolution, since a GPU can have a working cuBLAS and a broken cuDNN.
                image = jax.device_put(np.ones((1, 1, 8, 8), "float32"), device.jax_device)
                jax.lax.conv(image, image, (1, 1), "SAME").block_until_ready()
            except RuntimeError as error:
                detail = f"{device.name} cannot run a convolution: {first_line(error)}"
                yield Check(device.label, FAILED, detail, "Reinstall JAX for this device.")
            else:
                yield Check(device.label, OK, f"{device.name} ran a test kernel.")
                yield _tracing(device, image)


def _tracing(device: "Device", array: Any) -> Check:
    from jaxprof.backends.xla.profiling.recorder import ProfilerError, recording

    name = f"{device.label} trace"
    try:
        with recording(device) as traced, traced.mark():
            (array + 1).block_until_ready()
        traced.calls()
    except ProfilerError as error:
        return Check(name, WARNING, f"No in-model times: {error.cause}", error.fix)
    return Check(name, OK, "The profiler sees its kernels.")


def _converter() -> Check:
    if not installed_version("ai-edge-litert"):
        return Check("converter", ABSENT, "TFLite and boards need the edge extra.", INSTALL_EDGE)
    if version := installed_version("litert-converter"):
        return Check("converter", OK, f"litert-converter {version}")
    return Check("converter", ABSENT, "Without litert-converter, only .tflite files can be run.")


def _tensorboard() -> Check:
    if missing := missing_for_tensorboard():
        detail = f"`jaxprof view` needs {' and '.join(missing)}."
        return Check("tensorboard", ABSENT, detail, INSTALL_TENSORBOARD)
    return Check("tensorboard", OK, f"with XProf {installed_version('xprof')}")


def _cache() -> Check:
    if folder := cache_folder("xla"):
        return Check("cache", OK, str(folder.parent))
    detail = "There is nowhere to keep compiled layers, so every run compiles again."
    return Check("cache", WARNING, detail, "Set JAXPROF_CACHE_DIR to a folder you can write to.")


def _logdir(store: RunStore) -> Check:
    try:
        store.check_writable()
    except RequestError as error:
        return Check("log folder", FAILED, error.cause, error.fix)
    return Check("log folder", OK, f"{store.logdir}, saved runs: {len(store.ids())}")


def _load() -> Iterator[Check]:
    if hasattr(os, "getloadavg"):
        load, cores = os.getloadavg()[0], os.cpu_count() or usable_cores()
        detail = f"{load:.1f} of {cores} cores were busy in the last minute."
        if load > cores / 2:
            yield Check("load", WARNING, detail, "Close other programs before you measure.")
        else:
            yield Check("load", OK, detail)
