"""Each of JAX's primitives is counted, or is known not to be."""

import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax._src.cudnn import fused_attention_stablehlo as cudnn
from jax.experimental import pallas
from jax.extend.core import Primitive
from support.tracing import case_of, normal

from jaxprof.graph import op_flops, primitives

# What they hold is counted.
HOLDERS = """
    call closed_call cond custom_jvp_call custom_linear_solve custom_vjp_call jit remat2 scan while
"""
UNKNOWN = """
    approx_top_k sort top_k eig eigh hessenberg schur svd tridiagonal cholesky_update ormqr
    composite cudnn_fusion custom_lin eval_jaxpr scaled_dot select_and_scatter
    random_gamma random_gamma_grad random_poisson rng_uniform
    all_gather_done all_gather_reduced_start all_gather_start all_to_all_done all_to_all_start
    pbroadcast_done pbroadcast_dynamic pbroadcast_start pmax_scatter pmin_scatter ppermute_done
    ppermute_start precv psend psum_done psum_invariant_start psum_start pxor reduce_scatter_done
    reduce_scatter_start unreduced_pmax unreduced_pmin unreduced_psum_start
    unreduced_reduce_scatter_start
"""
SQUARE, TALL, COMPLEX = normal(2, 6, 6), normal(12, 3), np.ones((4, 8), "complex64")


def test_each_primitive_is_counted_or_listed_as_unknown():
    homes = ("jax._src.lax", "jax._src.cudnn", "jax._src.random", "jax.extend.core")
    modules = [x for name, x in list(sys.modules.items()) if name.startswith(homes)]
    names = {x.name for each in modules for x in vars(each).values() if isinstance(x, Primitive)}
    listed = {*HOLDERS.split(), *UNKNOWN.split()}
    assert len(names) > 200 and not any(map(op_flops.has_rule, listed))
    assert {x for x in names if not op_flops.has_rule(x)} - listed - primitives.COLLECTIVES == set()


def row_of(function, *arrays, **options):
    return case_of(jax.named_scope("layer")(lambda *x: function(*x)), *arrays, **options).rows[0]


@pytest.mark.parametrize(
    ("function", "x", "flops"),
    [
        (lambda x: x @ x.T, COMPLEX, 8 * 4 * 8 * 4),
        (lambda x: x * x + x, COMPLEX, (6 + 2) * 32),
        (lambda x: lax.conv(x, x, (1,), "VALID"), COMPLEX[None], 8 * 32),
        (jnp.fft.fft, COMPLEX, 4 * 5 * 8 * 3),
        (jnp.fft.fft2, COMPLEX, 5 * 32 * 5),
        (jnp.fft.rfft, normal(4, 8), 4 * 2.5 * 8 * 3),
        (partial(jnp.fft.irfft, n=8), COMPLEX[:, :5], 4 * 2.5 * 8 * 3),
        (partial(lax.linalg.cholesky, symmetrize_input=False), SQUARE, 2 * 6**3 / 3),
        (lax.linalg.lu, SQUARE, 2 * 2 * 6**3 / 3),
        (partial(lax.linalg.qr, full_matrices=False), TALL, 2 * (2 * 12 * 9 - 2 * 27 / 3)),
        (lambda x: lax.linalg.triangular_solve(x, x), SQUARE, 2 * 6**3),
        (lambda x: jnp.linalg.solve(x, x[..., :1]), SQUARE, 2 * (2 * 6**3 / 3 + 2 * 6**2)),
    ],
)
def test_complex_numbers_ffts_and_linear_algebra(function, x, flops):
    assert row_of(function, x).flops == flops


def test_the_exact_gelu_has_flops_in_both_passes():
    def layer(w, x):
        return jax.nn.gelu(x * w, approximate=False)

    rows = case_of(layer, normal(8), normal(4, 8), backward=True).rows
    assert all(row.flops for row in rows)
    if hasattr(lax, "polynomial"):
        assert row_of(lambda x: lax.polynomial(x, [1.0, 2.0, 3.0]), normal(4, 8)).flops == 4 * 32


def test_a_ragged_matmul_counts_each_row_once_in_both_passes():
    def experts(w, x, sizes):
        return lax.ragged_dot(x, w, sizes)

    arrays = normal(3, 8, 5), normal(6, 8), np.array([1, 2, 3], "int32")
    forward, backward = case_of(experts, *arrays, backward=True).rows
    assert (forward.flops, forward.mnk, backward.flops) == (2 * 6 * 8 * 5, [6, 5, 8], 2 * 6 * 8 * 5)


def test_a_pallas_kernel_has_the_flops_that_it_declares():
    def double(x, cost):
        def kernel(x, out):
            out[...] = 2 * x[...]

        shape = jax.ShapeDtypeStruct(x.shape, x.dtype)
        return pallas.pallas_call(kernel, shape, interpret=True, cost_estimate=cost)(x)

    cost = pallas.CostEstimate(flops=123, transcendentals=0, bytes_accessed=0)
    assert [row_of(partial(double, cost=x), TALL).flops for x in (cost, None)] == [123, None]


def test_cudnns_attention_has_the_matmuls_of_xlas(monkeypatch):
    monkeypatch.setattr(cudnn, "check_cudnn_version", lambda: 99_000)
    monkeypatch.setattr(cudnn, "check_compute_capability", lambda *_: True)
    monkeypatch.setattr(cudnn, "is_cuda_compute_capability_equal", lambda *_: True)
    query, keys = np.ones((2, 16, 4, 8), "float16"), np.ones((2, 32, 2, 8), "float16")
    attend = partial(jax.nn.dot_product_attention, implementation="cudnn")
    assert row_of(attend, query, keys, keys).flops == 2 * 2 * (2 * 4 * 16 * 32 * 8)
