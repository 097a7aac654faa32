import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.tracing import (
    assert_faithful,
    assert_timed,
    case_of,
    count_of,
    names_of,
    normal,
    rows_of,
    traced,
    weights_of,
)

import jaxprof

X = normal(2, 8)
IMAGES = normal(2, 8, 8, 3)
TOKENS = jnp.array([[1, 4, 2, 9]])
RNGS = {"params": jax.random.key(0), "dropout": jax.random.key(1)}


class Compact(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.avg_pool(nn.relu(nn.Conv(4, (3, 3))(x)), (2, 2), (2, 2))
        return nn.softmax(nn.Dense(5)(x.reshape(len(x), -1)))


class Setup(nn.Module):
    def setup(self):
        self.layers = [nn.Dense(8), nn.Dense(8)]
        self.head = nn.Dense(3)

    def encode(self, x):
        for layer in self.layers:
            x = nn.gelu(layer(x))
        return x

    def __call__(self, x):
        return self.head(self.encode(x))


class Normalised(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(use_running_average=not train)(nn.Dense(8)(x))
        return nn.Dropout(0.5, deterministic=not train)(x)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return x + nn.tanh(nn.Dense(8, name="dense")(nn.LayerNorm(name="norm")(x))), x.sum()


def scanned(block, **options):
    return nn.scan(block, variable_axes={"params": 0}, split_rngs={"params": True}, **options)


class Scanned(nn.Module):
    reverse: bool = False

    @nn.compact
    def __call__(self, x):
        return scanned(Block, length=3, reverse=self.reverse)(name="blocks")(x, None)


class ScannedRemat(nn.Module):
    @nn.compact
    def __call__(self, x):
        return scanned(nn.remat(Block), length=3)(name="blocks")(x, None)[0]


class Lifted(nn.Module):
    lift: object

    @nn.compact
    def __call__(self, x):
        block = self.lift(Block)
        return block(name="second")(block(name="first")(x)[0])[0]


class Twice(nn.Module):
    @nn.compact
    def __call__(self, x):
        dense = nn.Dense(8, name="dense")
        return dense(dense(x))


class Tied(nn.Module):
    @nn.compact
    def __call__(self, tokens):
        embed = nn.Embed(10, 8, name="embed")
        return embed.attend(nn.Dense(8, name="dense")(embed(tokens)))


class Attending(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.MultiHeadDotProductAttention(2, name="attn")(x)


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.GRUCell(4, name="cell"))(x)


class Trees(nn.Module):
    @nn.compact
    def __call__(self, batch, scale, double=False):
        x = jnp.concatenate([batch["left"], batch["right"]], axis=-1)
        y = nn.Dense(4)(x) * scale
        return {"y": y * 2 if double else y, "same": batch["left"], "label": "text"}


class Branching(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(8, name="dense")(x)
        x = jax.lax.cond(x.sum() > 0, jnp.sin, jnp.cos, x)
        return jax.lax.while_loop(lambda x: jnp.abs(x).sum() < 100, lambda x: 2 * x, x)


def vmapped(block):
    return nn.vmap(block, variable_axes={"params": 0}, split_rngs={"params": True})


def block_rows(name):
    return [f"{name}/norm", f"{name}/dense", f"{name}/tanh"]


SCAN_ROWS = ["blocks/norm", "blocks/dense", "blocks/reduce_sum"]
LIFTED_ROWS = block_rows("first") + block_rows("second")
STYLES = {
    "compact": (
        Compact(),
        [IMAGES],
        {},
        ["Conv_0", "relu", "avg_pool", "reshape", "Dense_0", "softmax"],
    ),
    "setup": (Setup(), [X], {}, ["layers_0", "gelu", "layers_1", "gelu#2", "head"]),
    "inference": (Normalised(), [X], {"train": False}, ["Dense_0", "BatchNorm_0"]),
    "training": (Normalised(), [X], {"train": True}, ["Dense_0", "BatchNorm_0", "Dropout_0"]),
    "static-positional": (Normalised(), [X, False], {}, ["Dense_0", "BatchNorm_0"]),
    "scan": (Scanned(), [X], {}, SCAN_ROWS),
    "scan-reversed": (Scanned(reverse=True), [X], {}, SCAN_ROWS),
    "scan-remat": (ScannedRemat(), [X], {}, block_rows("blocks")),
    "remat": (Lifted(nn.remat), [X], {}, LIFTED_ROWS),
    "jit": (Lifted(nn.jit), [X], {}, LIFTED_ROWS),
    "vmap": (Lifted(vmapped), [X], {}, LIFTED_ROWS),
    "twice": (Twice(), [X], {}, ["dense", "dense#2"]),
    "tied": (Tied(), [TOKENS], {}, ["embed", "dense", "embed#2"]),
    "attention": (
        Attending(),
        [normal(2, 5, 8)],
        {},
        [
            f"attn/{name}"
            for name in [
                "query",
                "key",
                "value",
                "div",
                "dot_general",
                "softmax",
                "dot_general#2",
                "out",
            ]
        ],
    ),
    "rnn": (Recurrent(), [normal(2, 5, 3)], {}, None),
    "single-layer": (nn.Dense(3), [X], {}, ["dense"]),
    "sequential": (
        nn.Sequential([nn.Dense(4), nn.relu, nn.Dense(2)]),
        [X],
        {},
        ["layers_0", "relu", "layers_2"],
    ),
    "control-flow": (Branching(), [X], {}, ["dense", "reduce_sum", "cond", "while"]),
}


@pytest.mark.parametrize("style", STYLES)
def test_layers_reproduce_the_model(style):
    module, inputs, call_args, names = STYLES[style]
    prepared = traced(module, *inputs, call_args=call_args)
    variables = weights_of(prepared)
    options = {"rngs": RNGS, "mutable": ["batch_stats"], **call_args}
    expected, _ = jax.jit(lambda variables: module.apply(variables, *inputs, **options))(variables)
    real = jax.eval_shape(lambda: module.init(RNGS, *inputs, **call_args))

    assert_faithful(prepared, expected, count_of(real["params"]))
    if names:
        assert [layer.name for layer in prepared.graph.layers] == names


@pytest.mark.parametrize("style", STYLES)
def test_every_style_can_be_timed(style):
    module, inputs, call_args, _ = STYLES[style]
    assert_timed(module, *inputs, call_args=call_args)


def test_pytrees_go_in_and_out():
    inputs = ({"left": X, "right": normal(2, 3)}, jnp.float32(3))
    prepared = traced(Trees(), *inputs, call_args={"double": True})
    expected = Trees().apply(weights_of(prepared), *inputs, double=True)
    del expected["label"]
    assert_faithful(prepared, expected, 11 * 4 + 4)


def test_a_bound_module_keeps_its_weights():
    variables = Setup().init(jax.random.key(5), X)
    prepared = traced(Setup().bind(variables), X)
    assert prepared.model.weights.origin == "model"
    assert_faithful(prepared, Setup().apply(variables, X), count_of(variables))


def test_a_bound_submodule_is_a_model():
    variables = Setup().init(jax.random.key(5), X)
    head = Setup().bind(variables).head
    assert_faithful(traced(head, X), head(X), 8 * 3 + 3)


@pytest.mark.parametrize("call", ["beside", "apply", "closure"])
def test_variables_can_come_with_the_call(call):
    module = Normalised()
    variables = module.init(jax.random.key(5), X, False)
    prepared = {
        "beside": lambda: traced(module, variables, X, False),
        "apply": lambda: traced(module.apply, variables, X, False),
        "closure": lambda: traced(lambda x: module.apply(variables, x, False), X),
    }[call]()
    # Batch statistics are not parameters.
    assert_faithful(prepared, module.apply(variables, X, False), count_of(variables["params"]))
    assert [layer.name for layer in prepared.graph.layers] == ["Dense_0", "BatchNorm_0"]


def test_a_method_leaves_some_parameters_unused():
    bound = Setup().bind(Setup().init(jax.random.key(5), X))
    for rows in (rows_of(bound, X, method="encode"), rows_of(bound.encode, X)):
        assert list(rows) == ["layers_0", "gelu", "layers_1", "gelu#2", "(unused)"]
        assert rows["(unused)"].params == 8 * 3 + 3


def test_parameters_count_on_the_first_call():
    assert [row.params for row in rows_of(Twice(), X).values()] == [72, 0]
    assert [row.params for row in rows_of(Tied(), TOKENS).values()] == [80, 72, 0]


def test_a_head_applied_to_transposed_embeddings_is_one_layer():
    class LanguageModel(nn.Module):
        def setup(self):
            self.embed = nn.Embed(10, 8)
            self.head = nn.Dense(10, use_bias=False)

        def __call__(self, tokens):
            kernel = self.embed.embedding.T
            return self.head.apply({"params": {"kernel": kernel}}, self.embed(tokens))

    prepared = traced(LanguageModel(), TOKENS)
    assert_faithful(prepared, LanguageModel().apply(weights_of(prepared), TOKENS), 80)
    assert [layer.name for layer in prepared.graph.layers] == ["embed", "head"]


def test_a_scanned_layer_has_one_row_with_totals():
    dense = rows_of(Scanned(), X)["blocks/dense"]
    assert (dense.calls, dense.params, dense.flops) == (3, 3 * 72, 3 * 2 * 2 * 8 * 8)


def test_updated_statistics_are_outputs_only_in_training():
    def outputs(train):
        return len(traced(Normalised(), X, call_args={"train": train}).graph.block.outputs)

    assert (outputs(False), outputs(True)) == (1, 3)


def test_two_models_in_one_function_keep_apart():
    first, second = Twice().init(RNGS, X), Setup().init(RNGS, X)
    names = names_of(lambda x: Setup().apply(second, Twice().apply(first, x)), X)
    assert names[:3] == ["Twice/dense", "Twice/dense#2", "Setup/layers_0"]


def test_a_function_that_was_already_jitted_still_has_layers_and_keeps_no_marks():
    variables = Twice().init(RNGS, X)
    jitted = jax.jit(Twice().apply)
    jitted(variables, X)
    assert names_of(jitted, variables, X) == ["dense", "dense#2"]
    assert "Dense@" not in jitted.lower(variables, X).as_text(debug_info=True)


def test_partitioned_parameters_are_plain_weights():
    init = nn.with_partitioning(nn.initializers.lecun_normal(), ("in", "out"))
    module = nn.Sequential([nn.Dense(4, kernel_init=init)])
    prepared = traced(module, X)
    assert_faithful(prepared, module.apply(weights_of(prepared), X), 36)
    assert ("layers_0", "kernel") in [weight.path for weight in prepared.model.weights.items]


def test_bare_parameters_can_come_beside_the_module():
    variables = Twice().init(RNGS, X)
    assert_faithful(traced(Twice(), variables["params"], X), Twice().apply(variables, X), 72)


def test_an_image_without_a_batch_axis_is_one_example():
    model = nn.Sequential([nn.Conv(4, (3, 3)), nn.relu])
    case = case_of(model, normal(9, 8, 3))
    assert (case.batch, case.size) == (1, "9x8")
    with pytest.raises(jaxprof.JaxprofError, match="batch axis"):
        case_of(model, normal(9, 8, 3), batch="4")
