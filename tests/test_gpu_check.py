"""The parts of `make gpu-check` that must not be found broken while a GPU waits."""

import gzip
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support.commands import jaxprof, write
from support.samples import ROOT

spec = importlib.util.spec_from_file_location("gpu_check", ROOT / "benchmarks" / "gpu_check.py")
gpu_check = importlib.util.module_from_spec(spec)
spec.loader.exec_module(gpu_check)

pytestmark = pytest.mark.one_python


def test_it_goes_on_after_a_failure_and_after_a_step_that_hangs(tmp_path):
    from_checkout = "import jaxprof.edge.wire as w; print('/site/jaxprof/edge/' in w.__file__)"
    steps = [
        gpu_check.Step("fails", ["-c", "1 / 0"], 60),
        gpu_check.Step("hangs", ["-c", "import time; time.sleep(60)"], 0),
        gpu_check.Step("last", ["-c", from_checkout], 60),
    ]
    assert not gpu_check.run(steps, tmp_path)
    log = (tmp_path / "log.txt").read_text()
    for text in ("ZeroDivisionError", "fails: FAILED", "hangs: RAN OUT", "True\nlast: passed"):
        assert text in log


def test_its_traces_import_and_hold_no_path_of_this_machine(tmp_path):
    assert gpu_check.run(gpu_check.steps(tmp_path, stand_in=True)[:1], tmp_path, stand_in=True)
    traces = list(tmp_path.glob("*.xplane.pb.gz"))
    assert len(traces) == 2
    for trace in traces:
        assert str(ROOT).encode() not in gzip.decompress(trace.read_bytes())
        assert "layer1" in jaxprof("import", str(trace)).out


def test_without_a_gpu_it_says_so_and_measures_nothing():
    script = [sys.executable, ROOT / "benchmarks" / "gpu_check.py", "out"]
    done = subprocess.run(script, capture_output=True, text=True, env={"JAX_PLATFORMS": "cpu"})
    assert done.returncode == 1 and "STAND_IN=1" in done.stderr and not Path("out").exists()


def test_a_test_that_failed_keeps_its_traceback_when_a_later_one_is_killed():
    write("test_two.py", "import os\ndef test_a(): 1 / 0\ndef test_b(): os.kill(os.getpid(), 9)")
    arguments = ["-m", "pytest", "-p", "support.skips", "--failures-at-once", "test_two.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests")}
    done = subprocess.run([sys.executable, *arguments], capture_output=True, env=environment)
    assert done.returncode == -9 and b"ZeroDivisionError: division by zero" in done.stdout
