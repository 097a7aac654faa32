"""Real runs whose rows are shares: of one kernel, or of a time that tracing would slow."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.commands import jaxprof as command
from support.programs import KERNEL_BY_KERNEL
from support.tracing import codes, measured, normal, traced, weights_of

import jaxprof
from jaxprof.backends.xla.profiling import fenced, in_model


class Convolutions(nn.Module):
    @nn.compact
    def __call__(self, x):
        for index, side in enumerate((3, 5, 3)):
            x = nn.relu(nn.Conv(64, (side, side), name=f"conv{index}")(x))
        return nn.max_pool(x, (2, 2), (2, 2))  # With it, XLA makes one kernel of them all.


IMAGE, NAMES = normal(1, 28, 28, 64), ["conv0", "conv1", "conv2"]


def shared_kernel(rows):
    (kernel,) = (kernel for row in rows.values() for kernel in row.kernels if kernel.shares)
    return kernel


def test_heavy_layers_share_their_kernel_by_a_fenced_program_and_a_relu_stays_fused():
    case, rows = measured(Convolutions(), IMAGE, alone=False, runs=1)
    kernel = shared_kernel(rows)
    assert list(kernel.shares)[:3] == NAMES and kernel.fenced_ms > 0 and not kernel.is_estimate
    assert all(rows[name].in_model_estimated and not rows[name].fused_into for name in NAMES)
    assert [rows[name].fused_into for name in ("relu", "relu#2")] == NAMES[:2]
    kernels_ms = sum(k.time_ms for row in case.rows if row.is_layer for k in row.kernels)
    rows_ms = sum(row.in_model_ms or 0 for row in case.rows if row.is_layer)
    assert rows_ms == pytest.approx(kernels_ms, abs=1e-4) and "shared-kernel" not in codes(case)


def test_without_a_fenced_program_they_share_it_by_flops_and_that_is_said(monkeypatch):
    monkeypatch.setattr(fenced, "_PASSES", "xla_no_such_option")
    case, rows = measured(Convolutions(), IMAGE, alone=False, runs=1)
    assert list(shared_kernel(rows).shares.values()) == pytest.approx(
        [9 / 43, 25 / 43, 9 / 43], 0.01
    )
    assert "xla_no_such_option" in codes(case)["no-fences"].message and "shared-kernel" in codes(
        case
    )


def test_an_import_shares_by_flops():
    model = Convolutions()
    variables, run = weights_of(traced(model, IMAGE)), jax.jit(model.apply)
    run(variables, IMAGE).block_until_ready()
    with jax.profiler.trace("job"):
        for _ in range(3):
            run(variables, IMAGE).block_until_ready()
    result = command("import", "job", "--format", "csv")
    found = [row for row in result.rows if row["layer"] in NAMES]
    assert [row["in_model_estimated"] for row in found] == ["true"] * 3 and "by FLOPs" in result.err
    assert [row["kind"] for row in found] == ["convolution"] * 3


def test_no_second_program_is_compiled_for_layers_that_have_their_own_kernels(monkeypatch):
    monkeypatch.setattr(in_model, "compile_one", None)
    case, _ = measured(nn.Conv(64, (3, 3)), IMAGE, alone=False, runs=1)
    assert case.in_model_ms > 0 and not any(k.shares for row in case.rows for k in row.kernels)


def test_a_loop_that_tracing_slows_has_its_untraced_time_and_other_layers_keep_their_own():
    def model(w, u, xs, big):
        def step(x, inputs):
            with jax.named_scope("cell"):
                return jnp.tanh(x @ w + inputs), None

        with jax.named_scope("large"):
            big = big @ u
        return jax.lax.scan(step, xs[0], xs)[0], big

    arguments = normal(16, 16) / 4, normal(512, 512), normal(2000, 1, 16), normal(256, 512)
    case, rows = measured(
        jax.jit(model, compiler_options=KERNEL_BY_KERNEL), *arguments, runs=5, alone=False
    )
    assert rows["cell"].in_model_estimated and rows["large"].in_model_estimated is False
    assert all(kernel.is_estimate for kernel in rows["cell"].kernels if kernel.launches > 1)
    traced_ns = sum(s.duration_ns for s in case.tracing.timeline if s.row == rows["cell"].index)
    assert 0 < rows["cell"].in_model_ms < traced_ns / 1e6 and case.tracing.slowdown > 1
    run = jaxprof.Profile("m", [case])
    assert "measured untraced" in " ".join(run.render().split())
    assert "slowed by tracing" in run.render("chrome")


def test_a_loop_that_is_one_kernel_is_opened_in_the_fenced_program():
    def model(w, u, x):
        def step(x, _):
            for name, weight in (("a", w), ("b", u)):
                with jax.named_scope(name):
                    x = jnp.tanh(x @ weight)
            return x, None

        return jax.lax.scan(step, x, length=50)[0]

    case, rows = measured(model, normal(4, 4), normal(4, 4, seed=1), normal(4), alone=False)
    kernel = shared_kernel(rows)
    assert kernel.launches == 1 and kernel.fenced_ms and "fenced-differs" not in codes(case)
    assert rows["a"].in_model_ms + rows["b"].in_model_ms == pytest.approx(kernel.time_ms, abs=1e-5)
