"""Real traces on the CPU. Which row holds what is tested here; how long it takes is not."""

from dataclasses import replace
from types import SimpleNamespace

import flax.linen as nn
import jax
import jax.numpy as jnp
import pytest
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.tracing import codes, normal, traced

import jaxprof
from jaxprof.backends.xla.compiling.programs import Programs
from jaxprof.backends.xla.devices import Device
from jaxprof.backends.xla.numerics import uses_tf32
from jaxprof.backends.xla.profiling import in_model, recorder
from jaxprof.backends.xla.profiling.profiled_model import WITHOUT_COMMAND_BUFFERS
from jaxprof.backends.xla.timing.stopwatch import Stopwatch

X, W = normal(64, 256), normal(256, 256, seed=1) / 16
MLP = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(3)])


def measure(model, *inputs, **options):
    options = {"device": "cpu", "runs": 1} | options
    (case,) = jaxprof.profile(model, *inputs, save=False, **options).cases
    return case, {row.layer: row for row in case.rows}


def test_the_rows_of_one_call_add_up_to_its_kernels_and_the_call_is_measured_apart():
    case, rows = measure(MLP, normal(1024, 256))
    assert case.in_model_ms == pytest.approx(sum(row.in_model.median_ms or 0 for row in case.rows))
    last = max(span.start_ns + span.duration_ns for span in case.tracing.timeline)
    assert case.in_model_ms - rows["(call)"].in_model_ms == pytest.approx(last / 1e6, abs=1e-4)
    assert 0 < last / 1e6 < case.tracing.whole_model.median_ms
    assert rows["(call)"].in_model.samples == 1 and rows["(call)"].in_model_estimated is False
    for row in case.rows[:-2]:
        assert (row.in_model_ms or 0) == pytest.approx(
            sum(k.time_ms for k in row.kernels), abs=1e-5
        )


def test_a_slow_models_calls_are_untraced_and_traced_in_turn(monkeypatch):
    order, burst = [], Stopwatch.burst

    def spy(self, feed, size, *mark):
        if self.counts_page_faults:  # Not a probe.
            order.append(("traced" if mark else "untraced", size))
        return burst(self, feed, size, *mark)

    monkeypatch.setattr(Stopwatch, "burst", spy)
    monkeypatch.setattr(in_model, "_SHORTEST_TURN_S", 1e-9)
    case, rows = measure(MLP, X, runs=15, alone=False)
    assert order == [("untraced", 1), ("traced", 1)] * 15
    for timing in (case.whole_model, case.tracing.whole_model):
        assert [(b.round, len(b.samples_ms)) for b in timing.bursts] == [(n, 3) for n in range(5)]
    assert {burst.round for burst in rows["layers_0"].in_model.bursts} <= set(range(5))


def test_a_fusion_goes_to_its_heaviest_member_and_not_to_its_last():
    def model(x):
        with jax.named_scope("light"):
            x = x + 1
        with jax.named_scope("heavy"):
            x = jnp.sin(x) * x + x * x * x
        with jax.named_scope("last"):
            return -x

    _, rows = measure(model, X)
    (kernel,) = rows["heavy"].kernels
    assert kernel.also_holds == ["light", "last"] and rows["heavy"].fused_into is None
    for name in ("light", "last"):
        assert (rows[name].fused_into, rows[name].in_model_ms) == ("heavy", None)


def test_conv10_and_not_pool10_holds_their_kernel():
    _, rows = measure("squeezenet", alone=False)
    assert rows["relu_conv10"].fused_into == "conv10"
    assert not any("conv10" in kernel.also_holds for row in rows.values() for kernel in row.kernels)
    assert rows["pool10"].fused_into in (None, "conv10") and rows["conv10"].fused_into is None


def test_a_transpose_of_weights_is_layout_and_names_its_layer():
    def model(kernel, image):
        with jax.named_scope("conv"):
            return jax.lax.conv(image, kernel, (1, 1), "SAME")

    case, rows = measure(model, normal(8, 8, 3, 3), normal(2, 8, 16, 16))
    assert {kernel.serves for kernel in rows["(layout)"].kernels} == {"conv"}
    assert "copies made for conv (" in jaxprof.Profile("m", [case]).render()


def test_a_models_own_moves_are_its_layers_and_a_reshape_is_free():
    def model(x):
        with jax.named_scope("join"):
            x = jnp.concatenate([x, x[::-1]])
        with jax.named_scope("dense"):
            x = x @ W
        with jax.named_scope("flatten"):
            return x.reshape(-1)

    _, rows = measure(model, X)
    assert rows["join"].in_model_ms > 0 and rows["flatten"].in_model_ms == 0


def test_a_scans_body_counts_once_for_each_iteration():
    def model(stack, x):
        def step(x, weight):
            with jax.named_scope("dense"):
                return x @ weight, None

        return jax.lax.scan(step, x, stack)[0]

    case, rows = measure(model, jnp.stack([W] * 6), X)
    assert [kernel.launches for kernel in rows["dense"].kernels] == [6]
    assert not any("while" in kernel.name for row in case.rows for kernel in row.kernels)
    assert case.busy_ms < case.tracing.whole_model.median_ms
    assert "lost-events" not in codes(case)


def test_a_loop_whose_length_depends_on_data_is_not_taken_for_lost_events():
    def model(x):
        with jax.named_scope("loop"):
            return jax.lax.while_loop(
                lambda s: s[0] < s[1][0, 0] * 0 + 4, lambda s: (s[0] + 1, s[1] @ W), (0, x)
            )[1]

    case, rows = measure(model, X)
    assert "lost-events" not in codes(case)
    assert 4 in [kernel.launches for kernel in rows["loop"].kernels]


def test_attention_keeps_its_matmuls_though_xla_drops_their_labels():
    def attention(q, k, v):
        with jax.named_scope("scores"):
            scores = jnp.einsum("bqhd,bkhd->bhqk", q, k)
        with jax.named_scope("softmax"):
            weights = jax.nn.softmax(scores)
        with jax.named_scope("context"):
            return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    _, rows = measure(attention, *(normal(1, 64, 4, 64, seed=seed) for seed in range(3)))
    with_dots = {name for name, row in rows.items() for k in row.kernels if k.operation == "dot"}
    assert with_dots == {"scores", "context"}


def chain(**layers):
    """Each layer is called, under its name, on all the arguments and the results so far."""

    def model(*arrays):
        arrays = list(arrays)
        for name, layer in layers.items():
            arrays.append(jax.named_scope(name)(layer)(*arrays))
        return arrays[-1]

    return model


def holders_of(operation, rows):
    return [name for name, row in rows.items() for k in row.kernels if k.operation == operation]


def test_unlabelled_matmuls_of_one_size_each_find_their_own_layer():
    def scores(q):
        return jnp.einsum("bqhd,bkhd->bhqk", q, q + 1)

    model = chain(
        small=lambda a, b: scores(a),
        large=lambda a, b, *_: scores(b),
        again=lambda a, *_: scores(-a),
        total=lambda a, b, *results: jnp.stack(results),
    )
    _, rows = measure(model, normal(1, 128, 4, 16), normal(1, 128, 4, 256))
    assert holders_of("dot", rows) == ["small", "large", "again"]


def test_an_unlabelled_matmul_at_the_end_is_not_the_layer_before_it():
    model = chain(act=lambda x: jnp.tanh(x), project=lambda x, y: W @ y)
    assert holders_of("dot", measure(model, X[0])[1]) == ["project"]


def test_a_cumulative_sum_keeps_its_kernels_though_none_has_its_label():
    model = chain(sums=lambda x: jnp.cumsum(x, -1), act=lambda x, y: jnp.tanh(y))
    assert set(holders_of("reduce-window", measure(model, normal(64, 2048))[1])) == {"sums"}


def test_a_little_arithmetic_does_not_take_a_large_copy():
    model = chain(scale=lambda a, b: 2 * a, join=lambda a, b, c: jnp.concatenate([c, b]).T)
    _, rows = measure(model, normal(8, 256), W)
    assert rows["join"].in_model_ms > 0 and rows["join"].fused_into is None


def test_two_matmuls_in_one_small_loop_each_have_a_time():
    def model(xs, w, u):
        layers = chain(a=lambda h, x: x @ w, b=lambda h, *_: h @ u, c=lambda h, x, a, b: a + b)
        return jax.lax.scan(lambda h, x: (layers(h, x), None), jnp.zeros(4), xs)[0]

    _, rows = measure(model, normal(50, 4), normal(4, 4) / 4, normal(4, 4, seed=1) / 4)
    assert rows["a"].in_model_ms > 0 and rows["b"].in_model_ms > 0


def test_a_layer_named_like_a_bracketed_row_stays_a_layer():
    _, rows = measure(chain(**{"(idle)": jnp.tanh}), X)
    assert rows["(idle)#2"].is_layer and rows["(idle)#2"].in_model_ms > 0


def test_work_that_the_compiler_removed_is_unknown_and_noted():
    def model(x):
        with jax.named_scope("first"):
            a = x @ W
        with jax.named_scope("again"):
            b = x @ W
        return a + b

    case, rows = measure(model, X)
    assert rows["again"].in_model_ms is None
    assert "No kernel carries the name of again" in jaxprof.Profile("m", [case]).render()


def test_a_cached_program_never_brings_back_another_cut():
    def model(outer, inner):
        def call(x):
            with jax.named_scope(outer):
                x = x @ W
            with jax.named_scope(inner):
                return jnp.sort(x)

        return call

    first, again = (measure(model("dense", "sort"), X) for _ in range(2))
    assert again[0].whole_model.compile_cached
    assert [k.name for k in first[1]["sort"].kernels] == [k.name for k in again[1]["sort"].kernels]
    _, rows = measure(lambda x: jax.named_scope("both")(lambda x: jnp.sort(x @ W))(x), X)
    assert len(rows["both"].kernels) >= 2 and rows["(other)"].kernels == []


def test_either_measurement_can_be_skipped_but_not_both():
    case, rows = measure(MLP, X, alone=False)
    assert rows["layers_0"].in_model_ms > 0 and rows["layers_0"].alone_ms is None
    assert case.output_error is None and "Alone" not in jaxprof.Profile("m", [case]).render()
    case, rows = measure(MLP, X, in_model=False)
    assert list(rows) == ["layers_0", "relu", "layers_2"] and case.in_model_ms is None
    refused = command("layers", "squeezenet", "--no-alone", "--no-in-model")
    assert refused.code == 2 and "--no-alone and --no-in-model" in refused.err


def test_a_profiler_that_is_running_costs_only_the_in_model_column(tmp_path):
    with jax.profiler.trace(tmp_path / "theirs"):
        case, rows = measure(MLP, X)
        with pytest.raises(jaxprof.JaxprofError, match="already running") as caught:
            measure(MLP, X, alone=False)
    assert caught.value.exit_code == 3
    assert "already running" in codes(case)["no-trace"].message
    assert all(row.alone_ms > 0 and row.in_model_ms is None for row in rows.values())
    assert list(tmp_path.glob("theirs/**/*.xplane.pb"))  # Their trace was not ended for them.


def test_a_trace_needs_no_folder_unless_jax_hides_its_session(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("tempfile.tempdir", "missing")
        assert measure(MLP, X)[1]["layers_0"].in_model_ms > 0
    monkeypatch.setattr("jaxprof.graph.internals.profiler_session_class", lambda: None)
    assert measure(MLP, X)[1]["layers_0"].in_model_ms > 0
    monkeypatch.setattr("tempfile.tempdir", "missing")
    case, rows = measure(MLP, X)
    assert "TMPDIR" in codes(case)["no-trace"].advice and rows["relu"].alone_ms > 0


@pytest.fixture
def cpu_as_gpu(monkeypatch):
    """The GPU's path, run on the CPU. Its trace has no device plane, as without CUPTI."""
    stand_in = Device("gpu:0", "Stand-in", jax.devices("cpu")[0])
    monkeypatch.setattr("jaxprof.backends.xla.backend.find_device", lambda text: stand_in)
    write("net.py", NET)


@pytest.fixture
def with_cupti(cpu_as_gpu, monkeypatch):
    """`buffered` changes each event of the usual program, as a command buffer would."""
    read_trace, kept = recorder.read_trace, SimpleNamespace(part=1.0, buffered=None, usual=None)

    def read(space):
        trace = read_trace(space)
        events = trace.events.get("cpu", [])
        kept.usual = kept.usual or [events[0].program_id]
        if kept.buffered:
            events = [kept.buffered(e) if [e.program_id] == kept.usual else e for e in events]
        part = kept.part if len(trace.marks) > 3 else 1.0
        return replace(trace, events={"gpu:0": events[: round(part * len(events))]})

    monkeypatch.setattr(recorder, "read_trace", read)
    return kept


def in_a_buffer(event):
    return replace(event, hlo_op="command_buffer_1")


def test_a_command_buffers_kernels_are_named_and_keep_their_own_times(with_cupti):
    with_cupti.buffered = lambda event: replace(in_a_buffer(event), end=event.start + 1000)
    case, rows = measure(MLP, X, alone=False, runs=5)
    assert case.tracing.changed_settings == {} and case.tracing.calls == 5
    assert rows["(other)"].kernels == [] and "Traced with" not in str(jaxprof.Profile("m", [case]))
    for row in (rows["layers_0"], rows["layers_2"]):
        assert row.in_model_ms == pytest.approx(1e-6 * len(row.kernels)) != 0


def test_a_command_buffer_with_other_kernels_is_turned_off_and_that_is_recorded(with_cupti):
    with_cupti.buffered = lambda event: replace(in_a_buffer(event), name="another")
    case, rows = measure(MLP, X, alone=False)
    assert case.tracing.changed_settings == {"xla_gpu_enable_command_buffer": ""}
    assert rows["(other)"].kernels == [] and rows["layers_0"].in_model_ms > 0
    assert 'xla_gpu_enable_command_buffer=""' in jaxprof.Profile("m", [case]).render()


def test_a_gpu_gives_device_time_alone(with_cupti):
    result = command("layers", *NET_ARGS, "--runs", "10")
    (case,) = jaxprof.load().cases
    assert case.tracing.changed_settings == {}
    for row in (row for row in case.rows if row.is_layer):
        assert row.alone.samples == row.alone_on_host.samples == 10 and row.on_floor is False
        assert row.alone.min_ms > 0 and row.alone.bursts != row.alone_on_host.bursts
    assert [row.layer for row in case.rows if row.in_model_estimated] == ["(idle)"]
    for text in ("the timing of untraced calls", "the time that the device was busy"):
        assert text in result.out


def test_a_full_buffer_leaves_the_last_layers_unknown(with_cupti):
    with_cupti.part = 0.6
    case, rows = measure(MLP, X, runs=50)
    assert rows["layers_0"].alone_ms > 0 and rows["layers_2"].alone_ms is None
    assert "lack events" in codes(case)["lost-events"].message and case.tracing.calls == 30
    assert "layers_2" in codes(case)["lost-events-alone"].message


def test_a_setting_that_xla_refuses_costs_only_the_in_model_column(with_cupti, monkeypatch):
    with_cupti.buffered = in_a_buffer
    monkeypatch.setitem(WITHOUT_COMMAND_BUFFERS, "xla_no_such_option", "")
    case, rows = measure(MLP, X)
    assert "xla_no_such_option" in codes(case)["no-trace"].message and rows["relu"].alone_ms > 0


def test_no_kernel_events_is_a_failure_with_a_cause_and_never_zeros(cpu_as_gpu):
    result = command("layers", *NET_ARGS, "--runs", "1", "--format", "csv")
    assert all(row["in_model_ms"] == "" and float(row["alone_ms"]) > 0 for row in result.rows)
    for text in ("no kernel events from gpu:0", "CUPTI", "use the host's clock"):
        assert text in result.err
    result = command("layers", *NET_ARGS, "--runs", "1", "--no-alone")
    assert (result.code, result.out) == (3, "") and "CUPTI" in result.err


@pytest.mark.parametrize(
    ("capability", "precision", "dtype", "expected"),
    [
        ("9.0", "default", "float32", True),
        ("8.0", "high", "float32", True),
        ("9.0", "TF32_TF32_F32", "float32", True),
        ("9.0", "highest", "float32", False),
        ("9.0", "F32_F32_F32", "float32", False),
        ("9.0", "default", "bfloat16", False),
        ("7.0", "default", "float32", False),
        ("gfx942", "default", "float32", None),
    ],
)
def test_whether_float32_means_tf32(capability, precision, dtype, expected):
    with jax.default_matmul_precision(precision):
        graph = traced(MLP, X, dtype=dtype).graph
    gpu = Device("gpu:0", "", SimpleNamespace(compute_capability=capability))
    assert uses_tf32(graph, gpu) is expected


def test_a_chain_that_xla_repeats_is_credited_to_the_layer_that_each_kernel_ends_in():
    def chain(x):
        outputs = []
        for index in range(3):
            with jax.named_scope(f"step{index}"):
                x = x * (index + 2.0) + 1
            outputs.append(x)
        return outputs

    _, rows = measure(chain, normal(512, 512))
    assert [len(rows[f"step{index}"].kernels) for index in range(3)] == [1, 1, 1]


@pytest.mark.parametrize("devices", [None, 2])
@pytest.mark.parametrize("has_callback", [False, True])
def test_the_call_is_timed_on_the_path_that_launches_the_model(has_callback, devices, monkeypatch):
    def model(x):
        if has_callback:
            jax.debug.print("{}", x.sum())
        return jnp.tanh(x)

    made, build = [], Programs.__init__
    monkeypatch.setattr(
        Programs, "__init__", lambda *given: (made.append(given[0]), build(*given))[1]
    )
    _, rows = measure(model, X, alone=False, data_parallel=devices)
    launches = [
        program.compiled._executable.unsafe_call for program in (made[0].model, made[0].empty)
    ]
    assert [each.has_host_callbacks for each in launches] == [has_callback] * 2
    assert rows["(call)"].in_model_ms > 0
