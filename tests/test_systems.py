"""Machines that are not here: ARM hosts, Macs and Windows."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.commands import NET, NET_ARGS, write
from support.runs import noisy_run
from support.tflite_models import dense_chain

from jaxprof import agent_code
from jaxprof.comparing.differences import is_one_machine
from jaxprof.comparing.pairing import Side
from jaxprof.results.machine import cpu_name

# Third-party code that needs these has already chosen its ways by the time that they go.
WITHOUT_POSIX = """
import os, shutil, signal, sys, types
import flax.linen, jax.numpy, rich.progress, typer
for name in ("fcntl", "pty", "pwd", "resource", "termios"):
    sys.modules[name] = None
for name in "fork getuid killpg sched_getaffinity sched_setaffinity setsid sysconf uname".split():
    delattr(os, name)
for name in ("SIGHUP", "SIGKILL", "SIGPIPE", "pthread_kill"):
    delattr(signal, name)
sys.platform = "win32"
shutil._winapi = types.SimpleNamespace(NeedCurrentDirectoryForExePath=lambda name: False)
from jaxprof.cli import main
codes = []
for line in sys.argv[1:]:
    sys.argv[1:] = line.split()
    try:
        main()
    except SystemExit as end:
        codes.append(end.code)
print("exits", *codes)
"""


def arm_host(monkeypatch, part, product):
    info = f"processor\t: 0\nCPU implementer\t: 0x41\nCPU part\t: {part}\n" * 4
    files = {"/proc/cpuinfo": info, "/sys/class/dmi/id/product_name": product}
    monkeypatch.setattr("platform.machine", lambda: "aarch64")
    monkeypatch.setattr(agent_code.identity.sensors, "text", files.get)
    return cpu_name.__wrapped__()


def test_an_arm_host_is_named_by_its_cores_and_its_product(monkeypatch):
    assert arm_host(monkeypatch, "0xd0c", "m6g.xlarge") == "4x Neoverse-N1 in m6g.xlarge"
    assert arm_host(monkeypatch, "0xd40", None) == "4x core 0x41:0xd40"


def test_a_mac_is_named_by_its_chip(monkeypatch):
    write("bin/sysctl", '#!/bin/sh\n[ "$2" = machdep.cpu.brand_string ] && echo Apple M3 Pro')
    Path("bin/sysctl").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path("bin").absolute()))
    monkeypatch.setattr("sys.platform", "darwin")
    assert cpu_name.__wrapped__() == "Apple M3 Pro"


@pytest.mark.parametrize(
    ("ours", "theirs", "is_one"),
    [
        (("Apple M1", "8"), ("Apple M3", "8"), False),
        (("Apple M1", "8"), ("Apple M1", "8"), True),
        (("aarch64", "4"), ("aarch64", "64"), False),  # as the first release named them
    ],
)
def test_compare_tells_such_machines_apart(ours, theirs, is_one):
    def side(name, cores):
        run = replace(noisy_run({"a": 1}, device_name=name), machine={"cpu": name, "cores": cores})
        return Side("A", run, run.cases[0])

    assert is_one_machine(side(*ours), side(*theirs)) == is_one


def test_without_posix_each_command_works_or_says_what_it_needs():
    write("net.py", NET), dense_chain(Path("a.tflite"))
    layers = f"layers {' '.join(NET_ARGS)} --device=cpu --threads=1 --energy --runs=1"
    working = [layers, "show -o run.json", "compare run.json latest", "report", "doctor"]
    refused = ["layers a.tflite", "doctor tflite", "run net.py"]
    command = [sys.executable, "-c", WITHOUT_POSIX, *working, *refused]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr and "needs Linux or macOS" in done.stderr, done.stderr
    assert done.stdout.endswith("exits 0 0 0 0 0 2 2 2\n"), done.stderr
