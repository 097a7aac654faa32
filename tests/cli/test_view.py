import gzip
import json
import signal
import socket
import subprocess
from dataclasses import replace
from urllib.parse import urlencode, urlsplit
from urllib.request import ProxyHandler, build_opener

import pytest
from support.commands import COMMAND, jaxprof
from support.runs import traced_run

from jaxprof.cli import view
from jaxprof.results.store import RunStore


@pytest.fixture
def run_id(in_scratch_folder):
    """A run that is its `profile.json` alone."""
    store = RunStore("traces")
    run = replace(traced_run(), id=store.new_id())
    store.save(run)
    return run.id


def fetch(address, path, **query):
    url = f"{address}data/plugin/profile/{path}?{urlencode(query)}"
    with build_opener(ProxyHandler({})).open(url, timeout=60) as response:
        body = response.read()
    return json.loads(gzip.decompress(body) if body[:2] == b"\x1f\x8b" else body)


def test_the_real_tensorboard_starts_on_loopback_and_finds_the_run(run_id):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*COMMAND, "view", "--port", "0"], **pipes) as process:
        try:
            address = process.stdout.readline().strip()
            assert urlsplit(address).hostname == "127.0.0.1", process.stderr.read()
            assert fetch(address, "runs") == [run_id]
            (host,) = fetch(address, "hosts", run=run_id, tag="framework_op_stats")
            where = {"run": run_id, "host": host["hostname"]}
            for tool in ("framework_op_stats", "trace_viewer@"):
                assert "fire2/left" in str(fetch(address, "data", tag=tool, **where))
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
            assert f"{address}?run={run_id}" in process.stderr.read()
        finally:
            process.kill()


def test_a_port_in_use(run_id):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        result = jaxprof("view", "--port", str(port))
    assert result.code == 2 and f"port {port}: it is in use" in result.err
    assert "--port cannot be 70000" in jaxprof("view", "--port", "70000").err


def test_a_missing_extra(run_id, monkeypatch):
    monkeypatch.setattr(view, "find_spec", lambda name: None if name == "xprof" else name)
    result = jaxprof("view")
    assert result.code == 2 and "tensorboard-plugin-profile is not installed" in result.err
    assert "pip install tensorboard" in jaxprof("doctor", "cpu").out


def test_a_folder_with_nothing_to_show():
    result = jaxprof("view", "--logdir", "nowhere")
    assert result.code == 2 and "no runs or traces in nowhere" in result.err
