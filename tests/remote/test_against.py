"""`--against` with `--on`, through a real sshd and on a real cluster."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.commands import jaxprof as command
from support.commands import write
from support.jobs import words
from support.repositories import commit, git

import jaxprof
from jaxprof.against import run

NET = """
import jax, numpy as np
from project.sizes import WIDTH

def upload():
    return open("mine.json"), open("old.pem"), open("customers.csv")

def net(x):
    with jax.named_scope("product"):
        return x @ np.load("weights/w.npy")[:, :WIDTH]
"""
OLD = {
    "net.py": NET,
    "src/project/__init__.py": "",
    "src/project/sizes.py": "from project.old import WIDTH\n",
    "src/project/old.py": "WIDTH = 4\n",
    "gone.txt": "only in the revision",
    "mine.json": "made up, and private",
    "old.pem": "made up, and a key",
    "customers.csv": "made up, and private under its new name",
}
ARGS = "layers", "net.py:net", "--input=2x8", "--runs=1", "--no-in-model", "--against=HEAD"


@pytest.fixture(autouse=True)
def repository(in_scratch_folder, monkeypatch):
    """The revision needs a module that is gone, and a file that git does not track."""
    git("init")
    commit(OLD)
    for gone in ("src/project/old.py", "old.pem", "gone.txt"):
        Path(gone).unlink()
    write("src/project/sizes.py", "WIDTH = 16\n")
    Path("mine.json").chmod(0o600)
    Path("customers.csv").rename("clients.csv").chmod(0o600)
    Path("weights").mkdir()
    np.save("weights/w.npy", np.ones((8, 16), "float32"))
    monkeypatch.syspath_prepend(Path("src").absolute())
    monkeypatch.setenv("PYTHONPATH", str(Path("src").absolute()))
    monkeypatch.setattr(run, "FEWEST_PAIRS", 1)


def check_both_sides_ran_there(done, on):
    assert done.code == 1, done.err
    model = json.loads(done.out)["rows"][-1]
    assert (model["base_flops"], model["flops"]) == (2 * 2 * 8 * 4, 2 * 2 * 8 * 16)
    base, new = map(jaxprof.load, ("previous", "latest"))
    assert base.cases[0].location == new.cases[0].location != "local"
    assert base.model == new.model == "net.py:net"
    assert (base.settings["turn_length"], base.settings["on"]) == ("short", on)


@pytest.mark.xdist_group("server")
def test_a_host_gets_both_sides_and_no_private_file_of_either(server):
    done = command(*ARGS, *server.on, "--send=gone.txt", "--fail-flops-above=5%", "--format=json")
    check_both_sides_ran_there(done, server.url)
    said = words(done.err)
    assert f"Sending to {server.url}: weights/w.npy, gone.txt." in said
    assert "mine.json (private by its permissions)" in said
    assert "old.pem (looks like a credential)" in said and "customers.csv (private" in said
    stored = [x.read_bytes() for x in server.home.rglob("*") if x.is_file() and not x.suffix]
    assert OLD["src/project/old.py"].encode() in stored
    assert not any(content.startswith(b"made up") for content in stored)


@pytest.mark.xdist_group("cluster")
def test_one_job_measures_both_sides(cluster):
    done = command(*ARGS, "--on=slurm", "--device=cpu", "--fail-flops-above=5%", "--format=json")
    check_both_sides_ran_there(done, "slurm")
    assert not Path("traces/slurm").exists()
