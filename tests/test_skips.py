"""CI's rule that only a missing GPU may skip a test."""

import os
import subprocess
import sys

import pytest
from support.commands import write
from support.samples import ROOT

FILES = {
    "test_gpu.py": "def test(): pytest.skip('needs a GPU')",
    "test_sample.py": "def test(): support.samples.sample('absent')",
    "test_mark.py": "@pytest.mark.skipif(True, reason='no')\ndef test(): pass",
    "test_module.py": "pytest.importorskip('absent_library')",
}


@pytest.mark.parametrize(
    ("options", "outcome"), [([], "4 skipped"), (["--no-skips"], "1 failed, 1 skipped, 2 errors")]
)
def test_every_kind_of_skip_fails_in_ci(options, outcome):
    for name, text in FILES.items():
        write(name, f"import pytest, support.samples\n{text}")
    command = [sys.executable, "-m", "pytest", "-p", "support.skips", *options]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests"), "PYTEST_ADDOPTS": ""}
    command.append("--continue-on-collection-errors")
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert f"= {outcome} in " in done.stdout and done.returncode == len(options)
