"""Two processes share a real GPU."""

import shutil

import jax
import pytest
from support.commands import write
from support.repositories import commit, git

import jaxprof
from jaxprof.against import run

NET = """
import jax

def net(x):
    with jax.named_scope("kept"):
        kept = x @ x
    with jax.named_scope("widened"):
        widened = x[: len(x) // {}] @ kept
    return kept, widened
"""


@pytest.mark.gpu(hardware=True)
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_the_sides_share_a_gpu_and_a_widened_layer_is_named(monkeypatch):
    monkeypatch.delenv("XLA_PYTHON_CLIENT_PREALLOCATE")  # The sides must get it from jaxprof.
    git("init")
    commit({"net.py": NET.format(8)})
    write("net.py", NET.format(1))
    monkeypatch.setattr(run, "FEWEST_PAIRS", 1)  # Each process takes seconds to start CUDA.
    monkeypatch.setattr("jaxprof.against.session.unsettled", lambda _: ())
    found = jaxprof.compare(
        "net.py:net",
        jax.ShapeDtypeStruct((2048, 2048), "float32"),
        against="HEAD",
        fail_above="50%",
        device="gpu",
        runs=25,
        time="150s",
    )
    sides = found.tables[0].sides
    assert [side.profile.settings["turn_length"] for side in sides] == ["short", "short"]
    assert all(side.case.device.startswith("gpu") for side in sides)
    assert any(failure.startswith("widened") for failure in found.failures), found.render()
