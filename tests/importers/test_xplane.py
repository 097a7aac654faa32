import gzip
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from jaxlib import _hlo
from support.commands import jaxprof, jaxprof_process, write
from support.samples import sample
from support.tracing import normal
from support.xplanes import NvidiaTrace

from jaxprof import load
from jaxprof.attribution.hlo import HloProgram
from jaxprof.importers.scope_names import ScopeNames
from jaxprof.protos import HloModule

pytestmark = pytest.mark.xdist_group("xplane")
CSV = ("--format", "csv")
X = normal(64, 128)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _=None):
        return self._widen(x), None

    def _widen(self, x):
        return nn.Dense(128, name="down")(nn.relu(nn.Dense(256, name="up")(x)))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x):
        x, _ = nn.remat(Block)(name="first")(x)
        stack = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=3)
        return nn.Dense(64, name="head")(stack(name="stack")(x, None)[0])


def record(folder, function, *arguments, steps=4, **options):
    settings = jax.profiler.ProfileOptions()
    for name, value in options.items():
        setattr(settings, name, value)
    arguments = jax.device_put(arguments, jax.devices("cpu")[0])
    jax.block_until_ready(function(*arguments))
    with jax.profiler.trace(folder, profiler_options=settings):
        for _ in range(steps):
            jax.block_until_ready(function(*arguments))
    return next(Path(folder).rglob("*.xplane.pb"))


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    @jax.jit
    def train_step(variables, x):
        return jax.value_and_grad(lambda v: (Net().apply(v, x) ** 2).mean())(variables)

    folder = tmp_path_factory.mktemp("job")
    shapes = jax.eval_shape(Net().init, jax.random.key(0), X)
    record(folder, train_step, jax.tree.map(lambda each: normal(*each.shape), shapes), X)
    return folder


def test_a_training_jobs_log_folder_gives_its_layers_in_both_directions(job):
    result = jaxprof("import", str(job), *CSV)
    times = {(row["layer"], row["direction"]): row["in_model_ms"] for row in result.rows}
    assert len(times) == len(result.rows) and result.err == ""
    for layer in ("first/up", "first/down", "stack/up", "stack/down", "head"):
        assert float(times[layer, "forward"]) > 0 and float(times[layer, "backward"]) > 0
    assert {(r["alone_ms"], r["model_ms"], r["flops"], r["traced_calls"]) for r in result.rows} == {
        ("", "", "", "4")
    }
    run = load()
    (up,) = (row for row in run.rows if (row.layer, row.direction) == ("stack/up", "forward"))
    assert run.model == "train_step" and {kernel.launches for kernel in up.kernels} == {3}
    blocks = [(r["layer"], r["direction"]) for r in jaxprof("show", "--depth", "1", *CSV).rows]
    assert {("stack", "forward"), ("stack", "backward")} <= set(blocks)
    assert "train_step" in jaxprof("runs").out and "The trace has 4" in jaxprof("show").out


def test_a_row_that_was_fused_across_the_passes_names_its_hosts_pass():
    def loss(x):
        with jax.named_scope("wave"):
            x = jnp.sin(x)
        with jax.named_scope("bend"):
            return jnp.tanh(x).sum()

    record("log", jax.jit(jax.grad(loss)), X)
    shown = jaxprof("import", "log").out
    rows = {row.key: row for row in load().rows if row.is_layer}
    (host,) = (row for row in rows.values() if row.in_model_ms)
    assert {direction for direction, _ in rows} == {"forward", "backward"}
    assert {row.host_key for row in rows.values() if row is not host} == {host.key}
    assert set(host.kernels[0].also_holds) == {r.label for r in rows.values() if r is not host}
    assert "such as an optimizer's, counts as forward" in shown


def test_importing_does_not_load_jax(job):
    result = jaxprof_process("import", str(job), PYTHONPROFILEIMPORTTIME="1")
    assert result.code == 0 and "first/up" in result.out and "jaxlib" not in result.err


def test_a_trace_without_scopes_gets_rows_by_op_and_says_why():
    model = nnx.Linear(128, 128, rngs=nnx.Rngs(0))
    result = jaxprof("import", str(record("log", jax.jit(lambda x: jnp.sort(model(x))), X)))
    assert {"dot_general", "sort"} <= {row.layer for row in load().rows}
    assert "Rows are by op" in result.out and "no scope names" in result.out


@pytest.mark.parametrize("order", ["ab" * 3, "aab" * 2, "aaaabb", "ab"])
def test_programs_of_one_name_are_cases_of_their_own(order):
    function = jax.jit(jnp.sort)
    arrays = jax.device_put({"a": X, "b": X[:8]}, jax.devices("cpu")[0])
    record("log", lambda: [function(arrays[name]).block_until_ready() for name in order], steps=1)
    jaxprof("import", "log")
    assert [case.program for case in load().cases] == ["sort", "sort#2"]
    assert sorted(case.tracing.calls for case in load().cases) == sorted(map(order.count, "ab"))


def test_an_evaluation_steps_time_is_not_the_training_steps():
    def loss(w):
        with jax.named_scope("fc"):
            return (x @ w).sum() ** 2

    def train_step(w):
        return jax.value_and_grad(loss)(w)

    def eval_step(w):
        return loss(w)

    x = normal(256, 256)
    steps = [jax.jit(train_step)] * 9 + [jax.jit(eval_step)] * 5
    record("log", lambda w: [jax.block_until_ready(step(w)) for step in steps], x, steps=1)
    titles = re.findall(r"^\w+_step", jaxprof("import", "log").out, re.M)
    assert sorted(titles) == ["eval_step", "train_step"]
    rows = [row for row in jaxprof("show", *CSV).rows if row["layer"] == "fc"]
    assert {(row["program"], row["direction"], row["traced_calls"]) for row in rows} == {
        *[("train_step", "forward", "9"), ("train_step", "backward", "9")],
        ("eval_step", "forward", "5"),
    }
    assert "train_step" not in jaxprof("show", "latest@program=eval_step").out


@pytest.mark.parametrize(("function", "steps"), [(jnp.tanh, 5), (jax.lax.sort, None)])
def test_the_wait_between_calls_of_one_kernel_is_not_idle(function, steps):
    (module,) = jax.jit(function).lower(X).compile().runtime_executable().hlo_modules()
    message = HloModule.FromString(module.as_serialized_hlo_module_proto())
    *_, (kernel, _) = HloProgram(message).launched()
    trace = NvidiaTrace(message.name)
    trace.embed(message.SerializeToString())
    for _ in range(5):
        trace.kernel(kernel.name, 10, gap_us=1000)
    Path("one.xplane.pb").write_bytes(trace.space.SerializeToString())
    assert jaxprof("import", "one.xplane.pb").code == 0
    (case,) = load().cases
    assert (case.tracing.calls, case.in_model_ms) == (steps, pytest.approx(0.05 / (steps or 1)))


@pytest.mark.parametrize(
    ("function", "names", "calls", "time_ms"),
    [
        (jnp.copy, "aaa", 12, 0.01),
        (jax.lax.sort, "aaa", None, 0.12),
        (jax.lax.sort, "abab", None, 0.16),
        (jax.lax.sort, "aab", 4, 2.03),
    ],
)
def test_eager_calls_in_a_row_are_not_one_step_with_idle_time(function, names, calls, time_ms):
    (module,) = jax.jit(function).lower(X).compile().runtime_executable().hlo_modules()
    message = HloModule.FromString(module.as_serialized_hlo_module_proto())
    ((kernel, _),) = HloProgram(message).launched()
    trace = NvidiaTrace()
    trace.embed(message.SerializeToString())
    for _ in range(4):
        trace.PROGRAM_ID, trace.module_name = NvidiaTrace.PROGRAM_ID, message.name
        for name in names:
            trace.kernel(kernel.name, 10, name=name, gap_us=1000)
        trace.PROGRAM_ID, trace.module_name = 8, "jit_other"
        trace.kernel("fusion", 1)
    Path("eager.xplane.pb").write_bytes(trace.space.SerializeToString())
    assert jaxprof("import", "eager.xplane.pb").code == 0
    case = load().cases[0]
    assert (case.tracing.calls, case.in_model_ms) == (calls, pytest.approx(time_ms))


def test_work_without_a_label_is_not_put_on_the_layer_beside_it():
    @jax.jit
    def model(x, w):
        sums = jnp.cumsum(x, -1)
        with jax.named_scope("act"):
            x = jnp.tanh(sums)[0]
        return w @ x

    jaxprof("import", str(record("log", model, normal(512, 2048), normal(64, 2048))))
    (act,) = (row for row in load().rows if row.layer == "act")
    assert "dot" not in {kernel.operation for kernel in act.kernels}
    assert {"dot", "reduce-window"} <= {
        k.operation for row in load().rows if row != act for k in row.kernels
    }


def test_a_trace_without_hlo_says_so():
    file = record("log", jax.jit(jnp.sort), X, enable_hlo_proto=False)
    assert "holds no HLO" in jaxprof("import", str(file)).out
    assert any("sort" in row.layer for row in load().rows)


@pytest.mark.parametrize(
    ("op_name", "direction", "name"),
    [
        ("jit(f)/jit(main)/Net/block/dense/dot_general", "forward", "block/dense"),
        ("jit(f)/transpose(jvp(Net))/block/dense/add", "backward", "block/dense"),
        ("jit(f)/vmap(jvp(Net))/block/jit(relu)/max", "forward", "block/relu"),
        ("jit(f)/Net/block/jit(_where)/select_n", "forward", "block/select_n"),
        ("jit(f)/Net/block/...qd,...kd->...qk/dot_general", "forward", "block/dot_general"),
        ("jit(f)/Net/while/body/closed_call/block/block._mlp/dense/add", "forward", "block/dense"),
        ("jit(f)/transpose(jvp(Net))/jvp(Net)/checkpoint/block/mul", "backward", "block/mul"),
        ("jit(f)/jvp(Net/block)/dense/conv[strides=(1/1)]", "forward", "block/dense"),
        ("jit(f)/Net/block/add;jit(f)/Net/other/mul", "forward", "block/add"),
        ("jit(f)/Net/body/add", "forward", "body"),
        ("jit(f)/Net/cond/branch_1_fun/cond/add", "forward", "cond"),
        ("jit(f)/Net/(idle)/add", "forward", "(idle)#2"),
        ("jit(f)/sub", "forward", "sub"),
    ],
)
def test_names_from_scopes(op_name, direction, name):
    place = ScopeNames([op_name, "jit(f)/Net/block/dense/add"]).label(op_name)
    assert (place.direction, place.name) == (direction, name)


@pytest.mark.parametrize(
    ("name", "programs", "kernels_ms"),
    [
        ("te_fused_attn", 1, 12.134),
        ("jax08_attention", 22, 3.846),
        ("jax08_gemm", 16, 3.476),
        ("tf_bert_v100", 0, 29.691 + 0.471),
    ],
)
def test_real_gpu_traces_keep_all_their_time(name, programs, kernels_ms):
    result = jaxprof("import", str(sample(f"xplane/{name}.xplane.pb")))
    assert (result.code, result.err) == (0, "") and "Rows are by op" in result.out
    run = load()
    assert len({case.program for case in run.cases} - {None}) == programs
    assert ("no table here" in result.out) == (programs > 4)
    rows = [row for row in run.rows if row.layer != "(idle)"]
    samples = [ms for row in rows for burst in row.in_model.bursts for ms in burst.samples_ms]
    # Streams that overlap count once, so the rows may add up to a little less.
    assert 0.99 * kernels_ms < sum(samples) < kernels_ms + 0.001


def test_eight_gpus_are_eight_cases_and_a_step_that_lost_its_labels_is_left_out():
    result = jaxprof("import", str(sample("xplane/conv_minimal_08.xplane.pb")), *CSV)
    convolutions = [row for row in result.rows if row["layer"] == "conv_general_dilated"]
    assert [row["device"] for row in convolutions] == [f"gpu:{n}" for n in range(8)]
    assert [row["traced_calls"] for row in convolutions] == ["4"] + ["5"] * 7
    assert all(0.3 < float(row["in_model_ms"]) < 0.33 for row in convolutions)
    assert "gpu:0: Kernels are missing or unlabelled in 1 of" in result.err


def h100_trace(name, rename=lambda name: name):
    text = sample(f"gpu/{name}.hlo.txt").read_text()
    module = _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()
    program = HloProgram(HloModule.FromString(module))
    trace = NvidiaTrace(program.name)
    trace.embed(module)
    for _ in range(3):
        for instruction, _ in program.launched():
            trace.kernel(rename(instruction.name), 10, gap_us=1)
    Path("h100.xplane.pb").write_bytes(trace.space.SerializeToString())
    return jaxprof("import", "h100.xplane.pb")


@pytest.mark.parametrize("name", ["cnn_forward", "cnn_backward"])
def test_flax_scopes_in_an_h100_program(name):
    assert h100_trace(name).err == ""
    (case,) = load().cases
    rows = {(row.layer, row.direction): row for row in case.rows}
    for direction in {"forward", name.removeprefix("cnn_")}:
        assert all(rows[layer, direction].in_model_ms for layer in ("conv1", "conv2", "head"))
    assert rows["(other)", "forward"].in_model_ms == 0 and case.tracing.calls == 3
    served = {kernel.serves for kernel in rows["(layout)", "forward"].kernels}
    assert {"conv1", "conv2 (backward)" if "backward" in name else "conv2"} <= served


def test_command_buffers_are_not_guessed_at():
    result = h100_trace("cnn_forward", lambda name: name if "cudnn" in name else "command_buffer_1")
    assert "xla_gpu_enable_command_buffer=" in result.err
    assert {row.layer for row in load().rows if row.in_model_ms} == {
        *("conv1", "conv2", "(other)", "(idle)")
    }


def test_the_newest_trace_in_a_folder_is_taken_with_all_its_hosts(job):
    file = next(job.rglob("*.xplane.pb"))
    for session, host in (("2026_01_02", "a"), ("2026_01_02", "b"), ("2026_01_01", "old")):
        Path("log", session).mkdir(parents=True, exist_ok=True)
        shutil.copy(file, f"log/{session}/{host}.xplane.pb")
    assert "newest of 2 traces in log: 2026_01_02" in jaxprof("import", "log").out
    assert len(load().cases) == 2


def test_a_packed_or_renamed_file_gives_the_same_rows(job):
    file = next(job.rglob("*.xplane.pb"))
    Path("trace é [1].gz").write_bytes(gzip.compress(file.read_bytes()))
    assert jaxprof("import", "trace é [1].gz", *CSV).out == jaxprof("import", str(file), *CSV).out


def refused(path):
    result = jaxprof("import", path)
    assert (result.code, result.out) == (2, "") and not Path("traces").exists()
    return result.err


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "is empty"),
        (lambda data: data[: len(data) // 2], "truncated or damaged"),
        (lambda data: data[:3], "truncated or damaged"),
        (lambda data: gzip.compress(data)[:-100], "truncated or damaged"),
        (lambda data: b'{"traceEvents": []}', "not an xplane"),
        (lambda data: b"\x00" * 64, "not an xplane"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(job, damage, cause):
    Path("bad.xplane.pb").write_bytes(damage(next(job.rglob("*.xplane.pb")).read_bytes()))
    assert cause in refused("bad.xplane.pb")


def test_a_path_with_no_kernels_is_refused_with_its_cause():
    assert "No such file" in refused("missing")
    write("folder/events.txt", "")
    assert "no .xplane.pb file in folder" in refused("folder")
    record("idle", lambda: None)
    assert "holds no kernel events" in refused("idle")


def test_a_case_of_copies_alone_is_not_said_to_lack_hlo():
    trace = NvidiaTrace()
    trace.copy(10)
    Path("copies.xplane.pb").write_bytes(trace.space.SerializeToString())
    shown = jaxprof("import", "copies.xplane.pb").out
    assert "These are copies" in shown and "HLO" not in shown


def test_jaxprofs_own_runs_are_passed_over(job):
    jaxprof("import", str(job), "--logdir", "mixed")
    assert "jaxprof show mixed" in refused("mixed")
    shutil.copytree(job, "mixed", dirs_exist_ok=True)
    os.utime(next(Path("mixed").rglob("case0*")))
    assert "first/up" in jaxprof("import", "mixed").out


def test_random_damage_never_gives_a_traceback():
    data, chance = sample("xplane/jax08_gemm.xplane.pb").read_bytes(), random.Random(0)
    codes = set()
    for _ in range(60):
        damaged = bytearray(data)
        for _ in range(chance.choice([1, 4, 16])):
            damaged[chance.randrange(len(data))] = chance.randrange(256)
        Path("fuzz.xplane.pb").write_bytes(damaged)
        result = jaxprof("import", "fuzz.xplane.pb", "--kernels")
        assert result.code in (0, 2), result.err
        assert result.code or jaxprof("show").code == 0
        codes.add(result.code)
    assert codes == {0, 2}


CACHED_JOB = """
import sys, jax, numpy as np

def model(x):
    with jax.named_scope("product"):
        return x @ x + 1

x = np.ones((128, 128), "float32")
if sys.argv[1] == "again":  # So that the IDs differ from the first time.
    jax.jit(lambda x: x - 1)(x)
step = jax.jit(model)
step(x)
with jax.profiler.trace(sys.argv[1]):
    jax.block_until_ready([step(x) for _ in range(3)])
"""


def test_a_program_from_the_persistent_cache_keeps_its_layers():
    write("job.py", CACHED_JOB)
    cache = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    for turn in ("first", "again"):
        subprocess.run([sys.executable, "job.py", turn], env=os.environ | cache, check=True)
    rows = jaxprof("import", "again", "--format=csv").rows
    assert (rows[0]["layer"], rows[0]["program"]) == ("product", "model")
