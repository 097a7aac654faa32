import subprocess
from pathlib import Path

import pytest
from support.boards import needs_program
from support.commands import jaxprof as command
from support.commands import write
from support.samples import ROOT
from support.tflite_models import SMALL, SMALL_ARGS, dense_chain


@pytest.fixture
def delegate(tmp_path):
    needs_program("cc")
    source = ROOT / "tests" / "support" / "delegate.c"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", "a delegate.so", source], check=True)
    return ["--device", "tflite", "--delegate", str(tmp_path / "a delegate.so"), "--runs", "1"]


def test_each_row_says_what_ran_it_and_its_error_is_from_what_the_delegate_gave(delegate):
    write("small.py", SMALL)
    done = command("layers", *SMALL_ARGS, *delegate, "--format", "csv")
    rows = {row["layer"]: row for row in done.rows}
    assert (rows["conv2"]["ran_by"], rows["head"]["ran_by"]) == ("xnnpack", "external")
    assert float(rows["conv2"]["error"]) < 1e-5 and float(rows["head"]["error"]) > 0.5


def test_a_delegate_that_takes_no_op_is_warned_of(delegate):
    done = command(
        "layers", dense_chain(Path("a.tflite")), *delegate, "--delegate-arg", "takes=none"
    )
    assert done.code == 0 and "took none of the ops" in done.err


def test_a_delegate_that_refuses_to_start_fails_the_run(delegate):
    done = command("layers", dense_chain(Path("a.tflite")), *delegate, "--delegate-arg", "chip=2")
    assert (done.code, done.out) == (2, "")
    assert "The delegate did not load" in done.err and "no such accelerator" in done.err
