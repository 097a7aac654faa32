"""Sharded programs run as they are written, on two real CPU devices."""

import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P
from support import sharded
from support.commands import jaxprof as command
from support.commands import jaxprof_process, write
from support.samples import ROOT
from support.sharded import ACTIVATION_BYTES, KERNEL_BYTES, X, mesh_of, on, weights
from support.stand_in import as_tpu
from support.tracing import case_of, codes, measured, traced

import jaxprof
from jaxprof.analysis.roofline import Roofline
from jaxprof.backends.xla.compiling.partitioning import infer_shardings
from jaxprof.backends.xla.compiling.programs import Programs
from jaxprof.backends.xla.devices import find_device
from jaxprof.errors import RequestError

MODELS = ROOT / "benchmarks" / "sharded_transformer.py"
QUICK = {"device": "cpu", "runs": 1, "warmup": 0}


@pytest.fixture(autouse=True)
def without_a_mesh():
    with jax.set_mesh(None):
        yield


def sent(case):
    return {row.label: row.comm_bytes for row in case.rows if row.comm_bytes}


def collectives(case):
    return [k.collective for row in case.rows for k in row.kernels if k.collective]


@pytest.mark.parametrize(
    ("factory", "backward"),
    [
        *((x, False) for x in (sharded.sharded_arrays, sharded.constraint, sharded.inner_jit)),
        *((x, False) for x in (sharded.nnx_class, sharded.nnx_made_under_a_mesh)),
        *((x, True) for x in (sharded.in_shardings, sharded.explicit_mesh, sharded.linen)),
        (sharded.shard_map, True),
    ],
    ids=lambda each: getattr(each, "__name__", each),
)
def test_each_way_of_sharding_gives_the_same_all_reduce_on_the_same_layer(factory, backward):
    case, rows = measured(factory, backward=backward, **QUICK)
    assert (case.devices, case.mesh.axes, case.output_error < 1e-5) == (2, {"model": 2}, True)
    (label,) = sent(case)
    assert label.partition("#")[0] == "down" and sent(case)[label] == ACTIVATION_BYTES
    assert [(x.kind, x.axes, x.devices) for x in collectives(case)] == [
        ("all-reduce", ["model"], 2)
    ]
    assert rows["down"].flops == 2 * rows["down"].device_flops == 2 * 8 * 16 * 32
    assert (rows["up"].params, rows["up"].weight_bytes) == (16 * 32, KERNEL_BYTES // 2)
    assert ("up (backward)" in rows) == backward and "not-as-written" not in codes(case)
    compute_ms = sum(r.compute_ms or 0 for r in case.rows if r.layer not in ("(idle)", "(call)"))
    assert sum(x.compute_ms for x in case.mesh.members) / 2 == pytest.approx(compute_ms, rel=0.01)
    assert "share this machine's cores" in str(jaxprof.Profile("m", [case]))


@pytest.mark.parametrize(
    "factory", [sharded.jit_step, sharded.step_around_shard_map, sharded.pmap_step]
)
def test_a_training_steps_combined_all_reduce_is_shared_by_bytes_in_the_backward_pass(factory):
    case, rows = measured(factory, **QUICK)
    assert sent(case) == {"down (backward)": KERNEL_BYTES, "up (backward)": KERNEL_BYTES}
    up, down, (combined,) = rows["up (backward)"], rows["down (backward)"], collectives(case)
    assert up.comm_estimated and up.in_model_estimated and not rows["up"].comm_estimated
    assert up.comm_ms == down.comm_ms == pytest.approx(combined.time_ms / 2, abs=1e-5)
    assert 0 <= up.comm_wait_ms <= up.comm_ms and 0 <= up.comm_exposed_ms <= up.comm_ms
    assert (case.batch, sum(row.params for row in case.rows)) == (8, 2 * 16 * 32)
    assert case.memory.donated == 2 * KERNEL_BYTES and case.output_error < 1e-5


def by_hand(strategy, batch, length, width):
    """The bytes of each row's collectives, for one block."""
    attention = dict.fromkeys(("query", "key", "value", "out"), width**2)
    sizes = {f"block0/{k}": x for k, x in (attention | {"up": 4 * width**2}).items()}
    sizes |= {"block0/down": 4 * width**2, "embed": 512 * width, "head": 512 * width}
    if strategy == "tensor":
        after = ("query", "key", "value", "up")
        names = ["block0/out", "block0/down", *(f"block0/{x} (backward)" for x in after)]
        return dict.fromkeys(names, 4 * batch * length * width)
    norms = {"block0/norm1": width, "block0/norm2": width}
    counts = {f"{name} (backward)": size for name, size in (sizes | norms).items()}
    counts |= {"(loss)": 1, **(sizes if strategy == "fsdp" else {})}
    return {name: 4 * count for name, count in counts.items()}


@pytest.mark.parametrize("strategy", ["data", "fsdp", "tensor"])
def test_a_transformers_collectives_have_the_bytes_of_a_count_by_hand(strategy):
    shape = {"batch": 32, "length": 64, "width": 16}
    args = {"strategy": strategy, "depth": 1, "devices": 2, **shape}
    case, _ = measured(f"{MODELS}:step", args=args, alone=False, **QUICK)
    expected = by_hand(strategy, **shape)
    assert sent(case) == expected
    assert sum(each.bytes for each in collectives(case)) == sum(expected.values())
    gathered = [each.bytes for each in collectives(case) if each.kind == "all-gather"]
    weights = [x for name, x in expected.items() if "(" not in name and strategy == "fsdp"]
    assert sorted(gathered) == sorted(weights)
    assert not any(row.comm_ms for row in case.rows if not row.is_layer)
    assert "undone" not in str(jaxprof.Profile("m", [case]))


def test_the_compiled_model_is_the_users_and_a_layer_alone_keeps_its_shardings():
    function, *arguments = sharded.in_shardings()
    graph = traced(function, *arguments).graph
    device = replace(find_device("cpu"), shardings=infer_shardings(graph, graph.shardings))
    programs = Programs(graph, device, True, lambda _: None)
    theirs = function.lower(*arguments).compile().memory_analysis()
    assert programs.model.memory.arguments == theirs.argument_size_in_bytes
    assert programs.model.memory.temporaries == theirs.temp_size_in_bytes
    up, down = (programs.steps[layer][1].compiled for layer in graph.layers)
    assert up.output_shardings[0].spec == sharded.COLUMNS
    assert ("all-reduce" in up.as_text(), "all-reduce" in down.as_text()) == (False, True)


@pytest.mark.parametrize("backward", [False, True])
def test_a_scan_inside_a_shard_map_keeps_its_layers_names_in_both_passes(backward):
    def local(stack, x):
        def block(x, w):
            with jax.named_scope("mix"):
                return jnp.tanh(x @ jax.lax.all_gather(w, "model", tiled=True)), None

        return jax.lax.scan(block, x, stack)[0]

    specs = {"in_specs": (P(None, "model"), P("model")), "out_specs": P("model")}
    model, stack = jax.shard_map(local, mesh=mesh_of(), **specs), np.ones((3, 16, 16), "f") / 16
    case, rows = measured(lambda ws, x: model(ws, x), stack, X, backward=backward, **QUICK)
    assert sent(case) == dict.fromkeys(["mix", "mix (backward)"][: 1 + backward], stack.nbytes)
    assert rows["mix"].calls == 3 and rows["mix"].alone_ms > 0 and case.output_error < 1e-5
    assert "shard_map" in rows


def test_the_roofline_takes_one_devices_work_without_communication():
    case, rows = measured(sharded.sharded_arrays, **QUICK)
    up, down = (Roofline(case).place_of(rows[name]) for name in ("up", "down"))
    assert up.flops_per_s == pytest.approx(1000 * rows["up"].flops / 2 / rows["up"].alone_ms)
    assert down.flops_per_s == pytest.approx(1000 * 8 * 16 * 32 / rows["down"].compute_ms)


def test_a_gathered_weight_is_in_the_memory_of_the_layer_that_needs_it():
    def model(weights, x):
        with jax.named_scope("first"):
            x = jnp.tanh(x @ weights[0])
        with jax.named_scope("gathers"):
            return x @ weights[1]

    small, large, batch = on(mesh_of(), P(), P("model"), P("model"))
    given = [
        jax.device_put(np.ones((16, 16), "f"), small),
        jax.device_put(np.ones((16, 4096), "f"), large),
    ]
    x = jax.device_put(np.ones((64, 16), "f"), batch)
    rows = {row.layer: row for row in jaxprof.summary(model, given, x, memory=True).rows}
    assert rows["gathers"].at_peak["temporaries"] >= 16 * 4096 * 4 > rows["first"].at_peak_bytes


def findings_of(model, *inputs, **options):
    case, _ = measured(model, *inputs, alone=False, **QUICK | options)
    # Times of so few calls would decide whether the finding is worth saying.
    undone = [(r.layer, k.operation) for r in case.rows for k in r.kernels if undoes(k)]
    return undone, case.mesh.replicated


def undoes(kernel):
    return kernel.collective and kernel.collective.undone_by


@pytest.mark.parametrize(
    ("detour", "needs_it", "expected"),
    [
        (P(), False, [("gate", "all-gather")]),
        (P(None, "model"), False, [("gate", "all-to-all")]),
        (P(None, "model"), True, []),
    ],
)
def test_a_resharding_that_is_undone_is_told_from_one_that_is_needed(detour, needs_it, expected):
    split, other = on(mesh_of(), P("model"), detour)

    def model(w, x):
        with jax.named_scope("up"):
            x = jax.lax.with_sharding_constraint(x @ w, split)
        with jax.named_scope("gate"):
            x = jnp.tanh(jax.lax.with_sharding_constraint(x, other))
            x = jax.lax.with_sharding_constraint(jnp.sort(x, 0) if needs_it else x, other)
            return 2 * jax.lax.with_sharding_constraint(x, split)

    assert findings_of(model, weights()[0], jax.device_put(X, split)) == (expected, {})


def test_a_large_weight_that_every_device_holds_is_named():
    whole, rows = on(mesh_of(), P(), P("model"))
    params = {name: np.ones((1024, 1024), "f") for name in ("whole", "split")}
    params = jax.device_put(params, {"whole": whole, "split": rows})

    def model(params, x):
        return x @ params["whole"] @ params["split"]

    assert findings_of(model, params, np.ones((2, 1024), "f"))[1] == {"whole": 2**22}


def test_data_parallel_splits_the_batch_and_says_where_each_layer_stops_gaining():
    options = QUICK | {"backward": True, "data_parallel": [1, 2], "save": False}
    run = jaxprof.profile(sharded.plain, weights(), X, **options)
    one, two = run.cases
    assert (one.devices, one.mesh, sent(one), two.devices, two.batch) == (1, None, {}, 2, 8)
    assert sent(two) == {"down (backward)": KERNEL_BYTES, "up (backward)": KERNEL_BYTES}
    assert two.rows[0].flops == one.rows[0].flops == 2 * two.rows[0].device_flops
    assert all(text in str(run) for text in ("1 device", "2 devices", "Scales to"))
    write("run.json", run.render("json"))
    rows = command("show", "run.json@devices=2", "--format=csv").rows
    assert {(row["devices"], row["mesh"]) for row in rows} == {("2", "data=2")}
    levels = [row["saturation_devices"] for row in command("show", "run.json", "--format=csv").rows]
    best = 1 if one.rows[0].alone_ms <= 1.1 * two.rows[0].alone_ms else 2
    assert levels[0] == str(best)


@pytest.mark.parametrize("given", [jax.ShapeDtypeStruct((4, 16), "float32"), X[:4]])
def test_an_input_is_sharded_as_the_factorys_that_it_replaces(given):
    def factory():
        return sharded.plain, weights(), batch_on(X)

    graph = traced(factory, given).graph
    assert graph.shardings.of(graph.block.inputs[-1]).shard_shape((4, 16)) == (2, 16)
    with pytest.raises(RequestError, match="are sharded"):
        traced(factory, X[0])


@pytest.mark.parametrize("kind", ["Auto", "Explicit", "pmap"])
def test_code_for_a_cluster_runs_on_one_device(kind):
    devices = jax.devices("cpu")[:1]
    model, x = jax.pmap(sharded.plain, in_axes=(None, 0), devices=devices), X[None]
    if kind != "pmap":
        mesh = jax.make_mesh((1,), ("d",), (jax.sharding.AxisType[kind],), devices=devices)
        jax.set_mesh(mesh)
        mapped = jax.shard_map(sharded.plain, in_specs=(P(), P("d")), out_specs=P("d"))
        model, x = (
            lambda weights, x: mapped(weights, jax.reshard(x, P("d")) if "x" in kind else x),
            X,
        )
    case, rows = measured(model, weights(), x, **QUICK)
    assert rows["up"].alone_ms > 0 and case.output_error < 1e-5 and case.mesh is None


def test_a_while_loop_inside_a_shard_map_is_one_row():
    def local(weights, x):
        x = jax.lax.while_loop(
            lambda x: x.max() < 9, lambda x: 2 * x, sharded.plain(weights, x) ** 2
        )
        return jax.lax.psum(x, "model")

    model = jax.shard_map(local, mesh=mesh_of(), in_specs=(P(), P("model")), out_specs=P())
    case, rows = measured(model, weights(), X, **QUICK)
    assert rows["while"].flops is None and sent(case) == {"psum": ACTIVATION_BYTES // 2}


@pytest.mark.parametrize("is_stated", [False, True])
def test_state_that_comes_back_sharded_otherwise_is_not_moved_back(is_stated):
    whole, rows = on(mesh_of(), P(), P("model"))

    def step(w, x):
        return jax.lax.with_sharding_constraint(w + x.sum(), rows)

    function = jax.jit(step, donate_argnums=0, out_shardings=rows if is_stated else None)
    case, _ = measured(function, jax.device_put(weights()[0], whole), X, device="cpu")
    assert sent(case) == {} and codes(case)["not-as-written"].cause == "resharded-state"


def test_a_sum_that_is_put_off_is_sent_where_it_is_made():
    jax.set_mesh(mesh_of("Explicit"))

    def model(weights, x):
        x = sharded.mlp(weights, x, out_sharding=P(None, None, unreduced={"model"}))
        with jax.named_scope("sum"):
            return jax.reshard(x, P())

    placed = jax.device_put(weights(), [sharded.COLUMNS, sharded.ROWS])
    case, _ = measured(model, placed, X, **QUICK)
    assert sum(sent(case).values()) == ACTIVATION_BYTES and case.output_error < 1e-5


def batch_on(x):
    return jax.device_put(x, *on(mesh_of(), P("model")))


@pytest.mark.parametrize(
    ("model", "options", "said"),
    [
        (lambda: jax.make_mesh((8, 8), ("a", "b")), {}, ["(8, 8)", "--cpu-devices 64"]),
        (lambda: np.array(jax.devices()).reshape(8, 8), {}, ["(8,8)", "--cpu-devices 64"]),
        (lambda: (jax.pmap(jnp.sin), np.ones((64, 2), "f")), {}, ["--cpu-devices 64"]),
        (lambda: (jnp.sin, batch_on(X)), {"batch": 3}, ["3x16", "model=2", "--cpu-devices"]),
        (sharded.jit_step, {"batch": 3}, ["'data': 2", "--cpu-devices"]),
        (sharded.step_around_shard_map, {"batch": 3}, ["('data',)", "--cpu-devices"]),
        (lambda: (jnp.sin, X), {"data_parallel": 3}, ["data=3", "--cpu-devices 3"]),
        (lambda: (jnp.sin, X[:3]), {"data_parallel": 2}, ["data=2", "--cpu-devices"]),
        (lambda: (jnp.sin, X[0]), {"data_parallel": 2}, ["no batch axis"]),
        (lambda: (jnp.sin, X), {"data_parallel": 0}, ["--data-parallel cannot be '0'"]),
        (lambda: (jnp.sin, X), {"cpu_devices": 5}, ["already started"]),
        (lambda: (jnp.sin, X), {"cpu_devices": 2, "device": "gpu"}, ["on the CPU"]),
        (sharded.sharded_arrays, {"data_parallel": 2}, ["sharded already", "model=2"]),
        (sharded.sharded_arrays, {"threads": 1}, ["--threads", "model=2"]),
        (sharded.pmap_step, {"batch": 2}, ["pmap", "--input"]),
        (sharded.pmap_step, {"batch": 8}, ["pmap", "--input"]),
        (sharded.shard_map, {"device": "tflite"}, ["shard_map", "one device"]),
    ],
)
def test_what_cannot_run_as_written_is_refused_with_the_mesh_and_the_fix(model, options, said):
    with pytest.raises(RequestError) as raised:
        jaxprof.profile(model, save=False, **QUICK | options)
    assert [words for words in said if words not in str(raised.value)] == [], raised.value


def test_annotations_without_a_mesh_are_not_dropped_silently():
    assert [each.cause for each in case_of(sharded.Annotated(), X).warnings] == ["no-mesh"]


@pytest.mark.one_python
def test_tflite_says_that_it_drops_the_shardings():
    run = jaxprof.profile(sharded.linen, device="tflite", runs=1, save=False)
    assert "without its shardings over the mesh model=2" in str(run)


FOUR = """
import jax, numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec as P

def model(params, x):
    with jax.named_scope("down"):
        return jax.numpy.tanh(x @ params["w"])

def make():
    mesh = Mesh(np.array(jax.devices())[[2, 0, 3, 1]].reshape(2, 2), ("data", "model"))
    placed = NamedSharding(mesh, P("model")), NamedSharding(mesh, P("data", "model"))
    params = {"w": np.ones((64, 64), "f")}
    return jax.jit(model, in_shardings=placed), params, np.ones((256, 64), "f")
"""


def test_cpu_devices_gives_a_model_its_mesh_and_each_collective_its_axis():
    write("four.py", FOUR)
    options = ["--cpu-devices=4", "--backward", "--runs=1", "--no-alone", "--kernels"]
    result = jaxprof_process("layers", "four.py:make", *options)
    assert result.code == 0 and "4 x cpu" in result.out and "data=2 x model=2" in result.out
    (case,) = jaxprof.load().cases
    forward, backward = (row for row in case.rows if row.layer == "down")
    assert [k.collective.axes for k in forward.kernels if k.collective] == [["model"]]
    assert ["data"] in [k.collective.axes for k in backward.kernels if k.collective]
    assert re.search(r"all-reduce\S* over model \(2 devices\), 32.8 kB, bus \d", result.out)
    assert [each.name for each in case.mesh.members] == ["cpu:2", "cpu", "cpu:3", "cpu:1"]


def test_a_tpus_trace_gives_the_layers_their_times_and_the_chip_its_peaks(monkeypatch):
    as_tpu(monkeypatch.setattr)
    case, rows = measured(sharded.plain, weights(), X, device="tpu")
    assert case.device == "tpu:0" and not {"no-trace", "host-clock"} & set(codes(case))
    assert rows["up"].in_model_ms > 0 and rows["up"].alone_ms < rows["up"].alone_on_host.median_ms
    assert case.peaks.is_stated and case.peaks.bandwidth(1) == 1638e9
    place = Roofline(case).place_of(rows["up"])
    assert place.compute_share == pytest.approx(place.flops_per_s / 918e12)


@pytest.mark.one_python
def test_runs_on_different_meshes_are_compared_layer_by_layer():
    options = QUICK | {"backward": True, "alone": False, "save": False}
    by_batch = jaxprof.profile(sharded.plain, weights(), X, data_parallel=2, **options)
    by_weights = jaxprof.profile(sharded.sharded_arrays, **options)
    comparison = jaxprof.compare(by_batch, by_weights)
    (up,) = (row for row in comparison.rows if row.label == "up (backward)")
    assert up.estimated and all(up.times_ms)
    lines = [" ".join(line.split()) for line in str(comparison).splitlines()]
    assert {"Differs: mesh A data=2; B model=2", "Messages A 4.10 kB; B 512 B"} <= set(lines)
