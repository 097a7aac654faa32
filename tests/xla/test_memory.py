"""The memory columns, and the estimate that keeps a CPU's kernel from killing a sweep."""

import importlib

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.boards import write_files
from support.tracing import case_of, normal

import jaxprof

memory = importlib.import_module("jaxprof.edge.memory")


class Skip(nn.Module):
    @nn.compact
    def __call__(self, x):
        kept = nn.Dense(20, use_bias=False, name="a")(x)
        wide = nn.Dense(100, use_bias=False, name="b")(kept)
        return nn.Dense(20, use_bias=False, name="c")(wide) + kept


def test_live_bytes_hold_a_skip_connection_until_it_is_read():
    rows = case_of(Skip(), normal(1, 10)).rows
    assert [row.weight_bytes for row in rows] == [800, 8000, 8000, 0]
    assert [row.output_bytes for row in rows] == [80, 400, 80, 80]
    given = 16_800 + 40
    assert [row.live_bytes - given for row in rows] == [80, 480, 560, 240]


def test_the_backward_pass_keeps_each_dense_layers_input():
    rows = case_of(Skip(), normal(1, 10), backward=True).rows
    assert [row.saved_bytes for row in rows[:4]] == [40, 80, 400, 0]


def test_a_large_intermediate_shows_although_the_output_is_tiny():
    def nearest(x):
        with jax.named_scope("nearest"):
            return jnp.argmin(x @ x.T, axis=1)

    run = jaxprof.profile(nearest, normal(5000, 4), runs=1, warmup=0, in_model=False, save=False)
    (case,), (row,) = run.cases, run.rows
    assert row.output_bytes == 20_000 and row.temp_bytes == pytest.approx(1e8, rel=0.1)
    assert row.live_bytes > row.temp_bytes and case.memory.temporaries == row.temp_bytes
    assert "100 MB<" in run.render(columns="memory")


def test_a_case_too_large_for_the_cpu_is_estimated_and_not_tried():
    run = jaxprof.profile(Skip(), normal(1, 10), batch=[1, 10**11, 2], runs=1)
    assert [case.model_ms is not None for case in run.cases] == [True, False, True]
    assert "estimated" in run.cases[1].out_of_memory and not run.partial
    assert "batch 100000000000  out of memory" in jaxprof.load().render()


@pytest.mark.parametrize(
    "files",
    [
        {
            "own": "0::/jobs/one",
            "jobs/memory.max": "5000",
            "jobs/memory.current": "4000",
            "jobs/memory.stat": "anon 3000\ninactive_file 700\nactive_file 300",
            "jobs/one/memory.max": "max",
            "jobs/one/memory.current": "10",
        },
        {
            "own": "4:memory:/\n3:cpu:/",
            "memory/memory.limit_in_bytes": "5000",
            "memory/memory.usage_in_bytes": "4000",
            "memory/memory.stat": "total_inactive_file 1000",
        },
    ],
)
def test_a_containers_limit_counts_and_its_cached_files_are_free(files, tmp_path, monkeypatch):
    write_files(tmp_path, files)
    monkeypatch.setattr(memory, "_CGROUPS", str(tmp_path))
    monkeypatch.setattr(memory, "_OWN_CGROUPS", str(tmp_path / "own"))
    assert memory.available() == 2000
