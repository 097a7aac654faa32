"""The lines that `tune` gives make the program that it measured."""

from pathlib import Path

import jax
import pytest
from support.tuned_models import EQUINOX, LINEN, NNX
from support.tuning import FUNCTIONS, fingerprint, measured, pasted, search_of

from jaxprof.analysis.fusion import SlowFusion
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.options import Limits
from jaxprof.tuning.xla import donation, fusion, precision, remat, scans

FUNCTION = FUNCTIONS.replace("(512, 16)", "(128, 16)")
SOURCES = {"linen": LINEN, "nnx": NNX, "equinox": EQUINOX, "function": FUNCTION}
EACH = pytest.mark.parametrize("framework", SOURCES)
NO_LIBRARY = Change("no library", compiler_options={"xla_cpu_experimental_ynn_fusion_type": ""})


def assert_pastes(search, tried, name):
    assert tried.trial, tried.candidate.reason
    ours = measured(search, tried.change)
    assert ours != fingerprint(search.bench._original.loaded.program.compiled)
    assert pasted(tried.candidate, name) == ours


@EACH
def test_compiler_options_with_bfloat16(framework):
    with search_of(SOURCES[framework], "model", Limits(0.1)) as search:
        change = NO_LIBRARY.plus(Change("bfloat16", settings={"dtype": "bfloat16"}))
        tried = search.attempt(change)
        assert 1e-4 < tried.candidate.error < 0.1 and not tried.candidate.patch
        assert_pastes(search, tried, "model")


@EACH
def test_remat_takes_the_fewest_blocks_that_fit_and_donates_too(framework):
    with search_of(SOURCES[framework], "step") as search:
        most = int(0.8 * search.outline.original.memory_bytes)
        search.limits = Limits(max_memory=most)
        donation.run(search)
        remat.run(search)
        _, first, *_ = search.tried
        assert first.candidate.memory_bytes <= most and first.candidate.error < 1e-4
        if framework == "function":
            assert first.candidate.change.startswith("recompute the body of the scan at users_net")
        else:
            count = first.candidate.change.partition(";")[0].count(",") + 1
            assert count < 4 and f" < {count} else " in first.candidate.patch
            blocks = [x for x in search.outline.blocks if len(x.layers) == 4][: count - 1]
            fewer = remat.recompute(search.outline, blocks) or ORIGINAL
            assert search.assess(fewer).memory_bytes > most
        assert Path("users_net.py").read_text() == SOURCES[framework]
        assert_pastes(search, first, "step")


@pytest.mark.parametrize("framework", ["linen", "function"])
def test_donation_gets_a_jit_of_its_own_and_says_that_the_old_arrays_are_gone(framework):
    with search_of(SOURCES[framework], "step") as search:
        donation.run(search)
        (tried,) = search.tried
        assert tried.candidate.change == "donate params" and tried.candidate.error < 1e-6
        combined = search.outline.advice(tried.change.plus(NO_LIBRARY))
        assert not combined.patch and "deletes the old arrays of params" in combined.lines
        assert_pastes(search, tried, "step")


def test_a_scan_is_unrolled():
    with search_of(FUNCTION, "model") as search:
        scans.run(search)
        assert search.tried[0].candidate.change == "unroll=4 at users_net.py:7"
        assert (
            "+    return lax.scan(layer, x, params, unroll=4)[0]" in search.tried[0].candidate.patch
        )
        assert_pastes(search, search.tried[0], "model")


def test_a_linen_scan_is_unrolled_on_the_line_that_lifts_it():
    source = LINEN + (
        "class Cell(linen.Module):\n"
        "    @linen.compact\n"
        "    def __call__(self, x, _):\n"
        "        return linen.tanh(linen.Dense(16)(x)), None\n"
        "class Net(linen.Module):\n"
        "    @linen.compact\n"
        "    def __call__(self, x):\n"
        "        stack = linen.scan(Cell, {'params': 0}, split_rngs={'params': True}, length=(4))\n"
        "        return stack(name='cells')(x, None)[0]\n"
    )
    with search_of(source, "model") as search:
        scans.run(search)
        assert "length=(4), unroll=4)" in search.tried[0].candidate.patch
        assert search.tried[0].candidate.error < 1e-5


@pytest.mark.parametrize("framework", ["linen", "nnx"])
def test_barriers_and_bfloat16_for_some_layers_combine_on_one_line(framework):
    with search_of(SOURCES[framework], "model", Limits(0.1)) as search:
        rows = [row for row in search.case.rows if row.mnk][:2]
        barriers = fusion.barriers(search.outline, [SlowFusion(rows, 2.0, 1.0)])
        lowered = precision.in_bfloat16(search.outline, [rows[1].layer])
        assert lowered.words.count("down") == 3 and lowered.words.endswith("and 1 more")
        tried = search.attempt(barriers.plus(lowered).plus(NO_LIBRARY))
        assert tried.candidate.patch.count("jax.lax.optimization_barrier(") == 2
        assert ("+import jax\n" in tried.candidate.patch) == (framework == "linen")
        assert_pastes(search, tried, "model")


def test_a_lower_matmul_precision():
    with search_of(FUNCTION, "model", Limits(0.1)) as search:
        precision.run(search)
        assert search.tried[1].candidate.change == "bfloat16 matmuls, summed in float32"
        before = jax.config.jax_default_matmul_precision
        assert_pastes(search, search.tried[1], "model")
        assert jax.config.jax_default_matmul_precision == before


def test_an_edit_that_leaves_the_program_as_it_was_is_not_timed():
    with search_of(FUNCTION, "model") as search:
        edits = search.outline.scans[0].site.set_keyword("unroll", "1")
        assert search.attempt(Change("same", edits=edits)).candidate.verdict == "skipped"


def test_a_layer_that_only_unpacks_an_array_has_no_line_to_edit():
    source = """
import numpy as np
def attend(x):
    q, k = x
    return q @ k
def model():
    return attend, np.ones((2, 4, 4), "f")
"""
    with search_of(source, "model") as search:
        assert len(search.case.rows) > 1
        assert {each.site.place for each in search.outline.layers.values()} == {"users_net.py:5"}
