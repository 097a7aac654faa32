import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jax.ad_checkpoint import checkpoint_name
from support.tracing import (
    assert_faithful,
    assert_timed,
    case_of,
    count_of,
    names_of,
    normal,
    traced,
)

import jaxprof
from jaxprof.errors import RequestError

X = normal(2, 8)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return nnx.relu(self.linear(x)) + 0.1


class Listed(nnx.Module):
    def __init__(self, wrap=lambda call: call, *, rngs):
        self.blocks = nnx.List([Block(rngs) for _ in range(2)])
        self.call_block = wrap(lambda block, x: block(x))

    def __call__(self, x):
        for block in self.blocks:
            x = self.call_block(block, x)
        return x


class Stateful(nnx.Module):
    def __init__(self, *, rngs):
        self.linear = nnx.Linear(8, 8, rngs=rngs)
        self.norm = nnx.BatchNorm(8, rngs=rngs)
        self.drop = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.norm(self.linear(x)))


class Scanned(nnx.Module):
    def __init__(self, *, rngs):
        self.blocks = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, x):
        step = nnx.scan(lambda x, block: block(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
        return step(x, self.blocks)


class Shared(nnx.Module):
    def __init__(self, *, rngs):
        self.first = self.second = nnx.Linear(8, 8, rngs=rngs)

    def __call__(self, x):
        return self.second(self.first(x))


class Tied(nnx.Module):
    def __init__(self, *, rngs):
        self.encode = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.decode = nnx.Linear(8, 8, use_bias=False, rngs=rngs)
        self.decode.kernel = self.encode.kernel

    def __call__(self, x):
        return self.decode(self.encode(x))


class Jitted(Block):
    @nnx.jit
    def __call__(self, x):
        return jnp.tanh(self.linear(x))


class Stacking(Listed):
    def __call__(self, x):
        stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *self.blocks)
        return jax.lax.scan(lambda x, block: (block(x), None), x, stacked)[0]


def sequential(rngs):
    return nnx.Sequential(Jitted(rngs), nnx.gelu, Jitted(rngs))


def in_inference(rngs):
    model = Stateful(rngs=rngs)
    model.eval()
    return model


LISTED_ROWS = ["blocks/0/linear", "blocks/0/relu", "blocks/1/linear", "blocks/1/relu"]
STYLES = {
    "list": (lambda rngs: Listed(rngs=rngs), LISTED_ROWS),
    "remat": (lambda rngs: Listed(nnx.remat, rngs=rngs), LISTED_ROWS),
    "jit": (lambda rngs: Listed(nnx.jit, rngs=rngs), LISTED_ROWS),
    "training": (lambda rngs: Stateful(rngs=rngs), ["linear", "norm", "drop"]),
    "inference": (in_inference, ["linear", "norm"]),
    "scan": (lambda rngs: Scanned(rngs=rngs), ["blocks/linear", "blocks/relu"]),
    "shared": (lambda rngs: Shared(rngs=rngs), ["first", "first#2"]),
    "tied": (lambda rngs: Tied(rngs=rngs), ["encode", "decode"]),
    "stacking": (lambda rngs: Stacking(rngs=rngs), None),
    "sequential": (
        sequential,
        ["layers/0/linear", "layers/0/tanh", "gelu", "layers/2/linear", "layers/2/tanh"],
    ),
}


@pytest.mark.parametrize("style", STYLES)
def test_layers_reproduce_the_model(style):
    build, names = STYLES[style]
    model = build(nnx.Rngs(0))
    prepared = traced(model, X)
    assert_faithful(prepared, nnx.clone(model)(X), count_of(nnx.state(model, nnx.Param)))
    if names:
        assert [layer.name for layer in prepared.graph.layers] == names
    assert_timed(model, X)


def test_a_class_is_built_for_inference_and_an_instance_is_taken_as_it_is():
    assert case_of(Stateful, X).mode == "inference"
    assert case_of(Stateful(rngs=nnx.Rngs(0)), X).mode == "training"


def test_the_instance_is_not_changed():
    model = Stateful(rngs=nnx.Rngs(0))
    attributes = set(vars(model.norm))
    jaxprof.profile(model, X, runs=1, save=False)
    assert set(vars(model.norm)) == attributes
    assert not model.norm.mean[...].any() and model.drop.rngs.count[...] == 0


def test_classes_are_put_back_after_an_exception():
    model = Listed(rngs=nnx.Rngs(0))
    before = [dict(vars(cls)) for cls in (Listed, Block, nnx.Linear)]
    with pytest.raises(jaxprof.JaxprofError):
        traced(model, normal(2, 5))
    assert [dict(vars(cls)) for cls in (Listed, Block, nnx.Linear)] == before


def test_a_function_may_take_the_model_or_close_over_it():
    model = in_inference(nnx.Rngs(0))

    def loss(model, x):
        return (model(x) ** 2).mean()

    for prepared in (traced(loss, model, X), traced(lambda x: loss(model, x), X)):
        assert_faithful(prepared, loss(model, X), 72 + 16)
        assert [layer.name for layer in prepared.graph.layers] == ["linear", "norm", "mean"]


def test_two_models_in_a_closure_go_by_their_variables():
    encoder, decoder = Block(nnx.Rngs(0)), Block(nnx.Rngs(1))
    names = names_of(lambda x: decoder(encoder(x)), X)
    assert names == ["encoder/linear", "encoder/relu", "decoder/linear", "decoder/relu"]


class NeedsValues(Block):
    def __init__(self, rngs):
        super().__init__(rngs)
        self.scale = float(jnp.abs(self.linear.kernel[...]).max())


class HidesAnArray(Block):
    def __init__(self, rngs):
        super().__init__(rngs)
        table = jnp.arange(8.0)
        self.shift = lambda x: x + table

    def __call__(self, x):
        return self.shift(self.linear(x))


@pytest.mark.parametrize("cls", [NeedsValues, HidesAnArray])
def test_a_constructor_that_cannot_be_traced_is_run(cls):
    assert_faithful(traced(cls, X), cls(nnx.Rngs(0))(X), 72)


def test_rngs_are_supplied_to_the_call():
    assert names_of(nnx.Dropout(0.5), X) == ["dropout"]


def test_attention_with_a_cache():
    model = nnx.MultiHeadAttention(2, 8, decode=True, rngs=nnx.Rngs(0))
    model.init_cache((2, 6, 8))
    step = normal(2, 1, 8)
    assert_faithful(traced(model, step), nnx.clone(model)(step), 4 * 72)


def test_modules_may_be_any_of_a_functions_arguments():
    def both(x, first, second):
        return second(first(x))

    first, second = in_inference(nnx.Rngs(0)), Block(nnx.Rngs(1))
    prepared = traced(both, X, first, second)
    assert_faithful(prepared, both(X, first, second), 72 + 16 + 72)
    names = [layer.name for layer in prepared.graph.layers]
    assert names == ["first/linear", "first/norm", "second/linear", "second/relu"]


def test_a_model_that_is_merged_from_its_state():
    model = in_inference(nnx.Rngs(0))
    definition, state = nnx.split(model)
    prepared = traced(lambda state, x: nnx.merge(definition, state)(x), state, X)
    assert_faithful(prepared, model(X), 72 + 16)
    assert [layer.name for layer in prepared.graph.layers] == ["linear", "norm"]


def test_a_captured_model_keeps_its_names_under_scan_and_is_left_as_it_was():
    model = Scanned(rngs=nnx.Rngs(0))
    before = set(vars(model.blocks))
    assert names_of(lambda x: nnx.clone(model)(x), X) == ["blocks/linear", "blocks/relu"]
    assert set(vars(model.blocks)) == before


def test_an_abstract_model_gets_random_weights():
    model = nnx.eval_shape(lambda: Stateful(rngs=nnx.Rngs(0)))
    (case,) = jaxprof.profile(model, X, runs=1, save=False).cases
    assert case.weights == "random" and case.output_error < 1e-4


def test_a_shared_module_goes_by_its_first_name():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.wte = nnx.Embed(9, 8, rngs=rngs)
            self.head = self.wte

        def __call__(self, tokens):
            return self.head.attend(self.wte(tokens))

    assert names_of(Model, jnp.array([[1, 2]])) == ["wte", "wte#2"]


def test_a_linen_module_inside():
    linen = nn.Sequential([nn.Dense(4), nn.Dense(3)])
    model = nnx.bridge.ToNNX(linen, rngs=nnx.Rngs(0)).lazy_init(X)
    prepared = traced(model, X)
    assert_faithful(prepared, model(X), 36 + 15)
    named = [layer.path[-1] for layer in prepared.graph.layers if layer.path]
    assert named == ["layers_0", "layers_1"]  # Beside them, the bridge advances its own RNGs.


class JitsItself(nnx.Module):
    def __init__(self, seed):
        self.w = nnx.Param(normal(8, 8, seed=seed))

    @nnx.jit
    def __call__(self, x):
        return x @ self.w[...]


def test_the_weights_that_nnx_jit_hands_back_are_not_outputs():
    class Model(nnx.Module):
        def __init__(self):
            self.shared = JitsItself(1)

        @nnx.jit
        def __call__(self, x):
            return self.shared(self.shared(x))

    prepared = traced(Model(), X)
    assert_faithful(prepared, Model()(X), 64)
    assert len(prepared.graph.block.outputs) == 1
    assert [len(layer.piece.outputs) for layer in prepared.graph.layers] == [1, 1]


class Total(nnx.Module):
    def __init__(self):
        self.sum = nnx.Variable(jnp.zeros(X.shape))


class Adds(Block):
    def __call__(self, x, total):
        total.sum[...] += x
        return self.linear(x)


def test_an_input_that_is_updated_in_place_has_its_work_counted():
    total = Total()
    prepared = traced(Adds(nnx.Rngs(0)), X, total)
    assert [layer.name for layer in prepared.graph.layers] == ["add", "linear"]
    assert prepared.output_count == 1 and not total.sum[...].any()


class NoPytree(nnx.Module, pytree=False):
    def __init__(self, rngs):
        self.layers = [nnx.Linear(8, 8, rngs=rngs), nnx.BatchNorm(8, rngs=rngs)]

    def __call__(self, x):
        return self.layers[1](self.layers[0](x))


def test_a_module_that_is_no_pytree_may_be_one_of_several_arguments():
    def step(model, total, x):
        total.sum[...] += x
        return model(x)

    model = NoPytree(nnx.Rngs(0))
    prepared = traced(step, model, Total(), X)
    assert not model.layers[1].mean[...].any()
    assert_faithful(prepared, model(X), 72 + 16)
    names = [layer.name for layer in prepared.graph.layers]
    assert names == ["add", "model/layers/0", "model/layers/1"]
    assert ("model", "layers", "0", "kernel") in [w.path for w in prepared.model.weights.items]


def test_an_identity_is_no_layer():
    first, second = (nnx.Linear(8, 8, rngs=nnx.Rngs(seed)) for seed in range(2))
    for identity in (nnx.identity, lambda x: checkpoint_name(x, "kept")):
        assert names_of(nnx.Sequential(first, identity, second), X) == ["layers/0", "layers/2"]


def test_a_model_that_needs_a_mesh_is_told_how_to_get_one():
    class Sharded(nnx.Module):
        def __init__(self, rngs):
            self.w = nnx.Param(jnp.ones((8, 8)), out_sharding=(None, "model"))

        def __call__(self, x):
            return x @ self.w[...]

    with pytest.raises(jaxprof.errors.RequestError, match=r"jax\.set_mesh"):
        traced(Sharded, X)


@pytest.mark.parametrize("axis_type", ["Auto", "Explicit"])
def test_a_model_on_a_mesh_is_measured_on_the_device_that_was_asked_for(axis_type):
    mesh = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType[axis_type],))
    with jax.set_mesh(mesh):
        initialise = nnx.with_partitioning(nnx.initializers.normal(), (None, "model"))
        model = nnx.Linear(8, 8, kernel_init=initialise, rngs=nnx.Rngs(0))
        (case,) = jaxprof.profile(model, X, threads=1, backward=True, runs=1, save=False).cases
        assert jax.sharding.get_mesh() == mesh
    assert case.output_error < 1e-4


def test_a_model_may_read_the_sharding_of_its_arrays():
    def model(w, x):
        return jax.sharding.reshard(x, jax.typeof(w).sharding) @ w

    with jax.set_mesh(jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Explicit,))):
        (case,) = jaxprof.profile(model, jnp.eye(8), X, runs=1, save=False).cases
    assert case.output_error < 1e-4


class Head(nnx.Module):
    def __init__(self, rngs):
        self.out = nnx.Linear(8, 3, rngs=rngs)

    def __call__(self, body, x):
        return self.out(body(x))


def test_a_module_that_is_given_to_the_model_holds_weights_and_is_no_input():
    head, body = Head(nnx.Rngs(0)), nnx.Linear(8, 8, rngs=nnx.Rngs(1))
    assert_faithful(traced(head, body, X), head(body, X), 27 + 72)
    case = case_of(head, body, X)
    assert [row.layer for row in case.rows] == ["body", "model/out"] and case.batch == 2
    with pytest.raises(RequestError, match="weights would be taken for data"):
        traced(Head, body, X)


def test_a_given_module_without_parameters_stays_an_input():
    class Scale(nnx.Module):
        def __init__(self):
            self.factor = nnx.Cache(normal(2, 8))

        def __call__(self, x):
            return x * self.factor[...]

    assert names_of(Head(nnx.Rngs(0)), Scale(), X)[-1] == "out"
