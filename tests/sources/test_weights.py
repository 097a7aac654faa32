from pathlib import Path

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file
from support.tracing import (
    assert_faithful,
    case_of,
    count_of,
    normal,
    run_in_order,
    traced,
    weights_of,
)

from jaxprof import JaxprofError

X = normal(2, 8)


class Net(nn.Module):
    width: int = 4

    @nn.compact
    def __call__(self, x):
        x = nn.BatchNorm(use_running_average=True)(nn.Dense(self.width)(x))
        return nn.Dense(3)(x)


def trained(tree):
    """Every array differs from what any initialiser gives."""
    leaves, structure = jax.tree.flatten(tree)
    return structure.unflatten(
        [np.abs(normal(*x.shape, seed=i)) + 0.1 for i, x in enumerate(leaves)]
    )


VARIABLES = trained(jax.eval_shape(Net().init, jax.random.key(0), X))


def save_orbax(path, tree):
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(Path(path).resolve(), tree)


def save_with_manager(path, tree):
    with ocp.CheckpointManager(Path(path).resolve()) as manager:
        manager.save(9, args=ocp.args.StandardSave(jax.tree.map(np.zeros_like, tree)))
        manager.save(10, args=ocp.args.StandardSave(tree))


def save_train_state(path, tree):
    class State(TrainState):
        batch_stats: dict

    state = State.create(apply_fn=None, tx=optax.adam(0.1), **tree)
    Path(path).write_bytes(serialization.to_bytes(state))


SAVERS = {
    "orbax": save_orbax,
    "steps": save_with_manager,
    "w.msgpack": lambda path, tree: Path(path).write_bytes(serialization.to_bytes(tree)),
    "state.msgpack": save_train_state,
    "w.npz": lambda path, tree: np.savez(path, **flatten_dict(tree, sep="/")),
    "w.safetensors": lambda path, tree: save_file(flatten_dict(tree, sep="."), path),
}


@pytest.mark.parametrize("path", SAVERS)
def test_each_format(path):
    SAVERS[path](path, VARIABLES)
    prepared = traced(Net, X, weights=path)
    assert_faithful(prepared, Net().apply(VARIABLES, X), count_of(VARIABLES["params"]))
    assert (prepared.model.weights.origin, prepared.warnings) == (path, [])


@pytest.mark.parametrize("path", ["w.npz", "w.safetensors", "w.msgpack"])
def test_bfloat16_files(path):
    rounded = jax.tree.map(lambda x: x.astype(jnp.bfloat16), VARIABLES)
    SAVERS[path](path, rounded)
    x = X.astype(jnp.bfloat16)
    prepared = traced(Net, x, weights=path)
    assert_faithful(prepared, Net().apply(rounded, x), count_of(VARIABLES["params"]), 0.02)
    assert case_of(Net, x, weights=path).dtype == "bfloat16"


@pytest.mark.parametrize("path", ["w.npz", "w.safetensors", "w.msgpack"])
@pytest.mark.parametrize("kept", [0, 0.5, 0.95])
def test_a_cut_file_is_reported(path, kept):
    SAVERS[path](path, VARIABLES)
    content = Path(path).read_bytes()
    Path(path).write_bytes(content[: int(len(content) * kept)])
    with pytest.raises(JaxprofError, match=f"Cannot read the weights in {path}"):
        traced(Net, X, weights=path)


def test_bare_parameters_leave_the_state_as_it_was_and_say_so():
    (warning,) = traced(Net, X, weights=VARIABLES["params"]).warnings
    assert "batch_stats/BatchNorm_0/mean" in warning.message


def test_a_wrong_shape_names_both():
    with pytest.raises(JaxprofError, match=r"is 4 in given, but the model needs 5"):
        traced(Net(5), X, weights=VARIABLES)


def test_missing_parameters_are_named():
    params = {name: tree for name, tree in VARIABLES["params"].items() if name != "Dense_1"}
    with pytest.raises(JaxprofError, match="lacks 2 of the model's parameters: Dense_1/bias"):
        traced(Net, X, weights={"params": params})


def test_two_sets_that_fit_are_not_guessed_between():
    with pytest.raises(JaxprofError, match="several sets"):
        traced(Net, X, weights={"student": VARIABLES, "teacher": VARIABLES})


def test_pickles_are_not_loaded():
    np.savez("w.npz", **VARIABLES)
    with pytest.raises(JaxprofError, match="pickled"):
        traced(Net, X, weights="w.npz")


def test_nnx_state():
    class Model(nnx.Module):
        def __init__(self, rngs):
            self.layers = nnx.List([nnx.Linear(8, 4, rngs=rngs), nnx.BatchNorm(4, rngs=rngs)])

        def __call__(self, x):
            return self.layers[1](self.layers[0](x))

    model = Model(nnx.Rngs(0))
    nnx.update(model, trained(nnx.state(model)))
    model.eval()
    save_orbax("state", nnx.state(model))
    assert_faithful(traced(Model, X, weights="state"), model(X), 36 + 8)


def test_equinox_paths():
    model = eqx.nn.MLP(8, 2, 4, 1, key=jax.random.key(7))
    arrays = {
        f"layers.{index}.{name}": np.asarray(getattr(layer, name))
        for index, layer in enumerate(model.layers)
        for name in ("weight", "bias")
    }
    save_file(arrays, "w.safetensors")
    other = eqx.nn.MLP(8, 2, 4, 1, key=jax.random.key(8))
    assert_faithful(traced(other, X[0], weights="w.safetensors"), model(X[0]), 46)


def test_a_functions_params_come_from_the_file():
    def forward(params, x):
        return x @ params["layers"][0] @ params["layers"][1]

    first, second = normal(8, 4), normal(4, 2)
    np.savez("w.npz", **{"layers/0": first, "layers/1": second})
    assert_faithful(traced(forward, X, weights="w.npz"), X @ first @ second, 40)


def test_what_an_initialiser_does_not_draw_at_random_is_kept():
    class Model(nn.Module):
        @nn.compact
        def __call__(self, x):
            loaded = self.param("loaded", lambda _: jnp.asarray(np.full(8, 7.0)))
            table = self.variable("tables", "angles", lambda: jnp.arange(8.0) ** 2)
            return nn.LayerNorm()(nn.Dense(8)(x * loaded + table.value))

    weights = weights_of(traced(Model, X))
    assert weights["params"]["loaded"].tolist() == [7] * 8
    assert weights["params"]["LayerNorm_0"]["scale"].tolist() == [1] * 8
    assert weights["tables"]["angles"].tolist() == [n * n for n in range(8)]


def test_a_model_that_loads_all_its_weights_is_not_called_random():
    model = nn.Dense(3, kernel_init=lambda *_: jnp.asarray(np.full((8, 3), 2.0)))
    prepared = traced(model, X)
    assert prepared.model.weights.origin == "model"
    assert_faithful(prepared, X @ np.full((8, 3), 2.0), 27)


def test_random_weights_keep_a_deep_network_finite_and_normal():
    model = nn.Sequential([layer for _ in range(100) for layer in (nn.Dense(16), nn.relu)])
    (output,) = run_in_order(traced(model, X))
    assert 1e-3 < np.abs(output).max() < 1e3


def test_a_function_gets_what_it_needs_from_a_training_state():
    def takes_variables(variables, x):
        return Net().apply(variables, x)

    def takes_params(params, x):
        return x @ params["Dense_0"]["kernel"]

    save_train_state("state.msgpack", VARIABLES)
    count = count_of(VARIABLES["params"])
    for function, given in ((takes_variables, VARIABLES), (takes_params, VARIABLES["params"])):
        assert_faithful(traced(function, X, weights="state.msgpack"), function(given, X), count)


def test_separate_weight_arguments_come_from_the_file_by_name():
    w, b = normal(8, 4), normal(4)
    np.savez("w.npz", w=w, b=b)
    assert_faithful(traced(lambda w, b, x: x @ w + b, X, weights="w.npz"), X @ w + b, 36)
