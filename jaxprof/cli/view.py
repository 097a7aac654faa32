"""`jaxprof view`: TensorBoard on the log folder, reachable from this machine only."""

import errno
import logging
import socket
import threading
from importlib.util import find_spec

from jaxprof.errors import JaxprofError, RequestError, RunError, first_line
from jaxprof.reports.messages import say
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import add_traces

_LOOPBACK = "127.0.0.1"
INSTALL_TENSORBOARD = "Run: pip install tensorboard tensorboard-plugin-profile"


def missing_for_tensorboard() -> list[str]:
    packages = {"tensorboard": "tensorboard", "xprof": "tensorboard-plugin-profile"}
    return [package for module, package in packages.items() if find_spec(module) is None]


def serve(store: RunStore, port: int | None) -> None:
    """Until Ctrl-C. Without a port, TensorBoard takes the first free one from 6006."""
    if missing := missing_for_tensorboard():
        raise RequestError(
            f"`jaxprof view` needs the tensorboard extra: {' and '.join(missing)} "
            f"{'are' if len(missing) > 1 else 'is'} not installed.",
            f"{INSTALL_TENSORBOARD}. Without them, `jaxprof show --format chrome -o trace.json` "
            "writes a trace for Perfetto.",
        )
    if port is not None:
        _check_free(port)
    _complete_runs(store)
    print(f"{_launch(store, port)}#profile", flush=True)
    say("note", f"TensorBoard shows {store.logdir} at that address.", "Ctrl-C stops it.")
    threading.Event().wait()


def _check_free(port: int) -> None:
    if not 0 <= port <= 65535:
        raise RequestError(f"--port cannot be {port}.", "Give 1 to 65535, or 0 for any free port.")
    try:
        socket.create_server((_LOOPBACK, port)).close()
    except OSError as error:
        reason = "it is in use" if error.errno == errno.EADDRINUSE else error.strerror
        raise RequestError(
            f"Cannot listen on port {port}: {reason}.",
            "Choose another with --port, or leave --port out to take a free one.",
        ) from error


def _complete_runs(store: RunStore) -> None:
    """A run that was copied in as `profile.json` alone has no traces yet."""
    for run_id in store.ids():
        try:
            if not any(store.folder(run_id).glob("*.xplane.pb")):
                add_traces(store, run_id, store.read(run_id))
        except JaxprofError as error:
            say("warning", error.cause)
    if not any(store.logdir.rglob("*.xplane.pb")):
        raise RequestError(
            f"There are no runs or traces in {store.logdir}.",
            "Make one with `jaxprof layers squeezenet`, or name another folder with --logdir.",
        )


def _launch(store: RunStore, port: int | None) -> str:
    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    options = ["--logdir", str(store.logdir.resolve()), "--host", _LOOPBACK, "--load_fast=false"]
    try:
        from tensorboard import program

        server = program.TensorBoard()
        server.configure(["tensorboard", *options, *([] if port is None else [f"--port={port}"])])
        return str(server.launch())
    except Exception as error:  # Its plugins fail in their own ways, as versions drift apart.
        raise RunError(
            f"TensorBoard did not start: {first_line(error)}",
            INSTALL_TENSORBOARD.replace("install", "install --upgrade"),
        ) from error
