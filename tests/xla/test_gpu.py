"""These need a GPU. `make gpu-check` runs them."""

import difflib

import jax
import pytest
from support.commands import jaxprof as command
from support.programs import sampler
from support.tracing import measured

import jaxprof
from jaxprof.attribution.command_buffers import Legend, kernel_of
from jaxprof.backends.xla.timing.roofline_kernels import XlaKernels
from jaxprof.sources.catalog import BUILT_INS

pytestmark = pytest.mark.gpu


@pytest.fixture
def no_compute_peak(monkeypatch):
    """Autotuning its kernels takes most of a minute, which one test in each process pays."""
    monkeypatch.setattr(XlaKernels, "flops_per_s", lambda *_: None)


@pytest.fixture
def misfits(monkeypatch):
    """How the kernels of a command buffer differed from those of the program without it."""
    found, fits = [], Legend.fits

    def noting(legend, call):
        kernels = (list(map(str, each)) for each in (legend._kernels, map(kernel_of, call)))
        found.extend(line[:200] for line in difflib.unified_diff(*kernels, n=1))
        return fits(legend, call)

    monkeypatch.setattr(Legend, "fits", noting)
    return found


@pytest.mark.parametrize("name", BUILT_INS)
def test_each_network_runs_with_the_same_rows_as_on_paper(name, misfits):
    (case,) = jaxprof.profile(name, device="gpu", runs=5, save=False).cases
    assert case.device == "gpu:0"
    assert case.output_error < 1e-2
    layers = [row for row in case.rows if row.is_layer]
    assert not {"no-trace", "host-clock", "lost-events"} & {w.code for w in case.warnings}
    shortest = min(layers, key=lambda row: row.alone_ms)
    assert 0 < shortest.alone_ms < shortest.alone_on_host.median_ms
    assert all(row.in_model_ms is not None or row.fused_into for row in layers)
    other, idle, call = case.rows[-3:]
    assert other.in_model_ms < 0.01 * case.busy_ms and idle.in_model_estimated and call.in_model_ms
    assert case.tracing.changed_settings == {}, misfits
    summary = command("summary", name, "--format", "csv").rows
    assert [row.layer for row in layers] == [row["layer"] for row in summary]


def test_auto_takes_the_gpu_and_cpu_does_not():
    run = jaxprof.profile("tinyyolo", size=64, device=["auto", "cpu"], runs=1, save=False)
    assert [case.device for case in run.cases] == ["gpu:0", "cpu"]


@pytest.mark.gpu(hardware=True)
def test_the_last_gpu_can_be_chosen_and_one_past_it_cannot():
    count = len(jax.devices("gpu"))
    run = jaxprof.profile("tinyyolo", size=64, device=f"gpu:{count - 1}", runs=1, save=False)
    assert run.cases[0].device == f"gpu:{count - 1}"
    assert run.cases[0].device_name == jax.devices("gpu")[-1].device_kind
    assert command("layers", "tinyyolo", "--device", f"gpu:{count}").code == 2


@pytest.mark.gpu(hardware=True)
def test_doctor_passes():
    assert command("doctor", "gpu").code == 0


def test_the_backward_pass_has_its_times_memory_and_peaks():
    run = jaxprof.profile("squeezenet", device="gpu", batch=4, backward=True, runs=5)
    (case,) = run.cases
    heavy = [row for row in case.rows if row.direction == "backward" and row.mnk]
    assert len(heavy) == 26 and all(row.in_model_ms or row.fused_into for row in heavy)
    assert case.memory.temporaries > 0 and case.peaks.flops_per_s["float32"] > 0


@pytest.mark.gpu(hardware=True)
@pytest.mark.needs_idle_gpu
def test_nvml_reads_more_power_under_a_model_than_at_rest(no_compute_peak):
    square = jax.numpy.ones((4096, 4096))
    run = jaxprof.profile(
        lambda x: jax.numpy.tanh(x @ x), square, device="gpu", energy=True, runs=5
    )
    (case,) = run.cases
    assert case.energy_missing is None
    assert case.power.source == "NVML" and case.power.model_w > case.power.idle_w > 0


def test_a_command_buffer_is_named_without_any_warm_up():
    case, rows = measured("vit", device="gpu", warmup=0, alone=False)
    assert rows["(other)"].in_model_ms < 0.01 * case.busy_ms


def test_a_donated_cache_is_updated_in_a_loop_whose_layers_have_times():
    arguments = sampler(steps=5)
    case, rows = measured(*arguments, device="gpu", runs=5)
    assert rows["proj"].calls == 5 and rows["proj"].in_model_ms > 0
    assert case.memory.donated >= arguments[-1].nbytes and not arguments[-1].is_deleted()


@pytest.mark.gpu(hardware=True)  # Its candidates run in a process where no CPU stands in.
def test_tune_tries_the_gpus_options_and_the_peak_adds_up(only_experiments):
    only_experiments("xla", "compiler_options")  # The rules could take all of this short search.
    found = jaxprof.tune("tinyyolo", size=64, device="gpu", runs=3, time=40, save=False)
    timed = [each for each in found.candidates if each.compiler_options and each.speedup]
    assert timed and all(each.error < 1e-2 for each in timed)
    (case,) = found.original.cases
    held = sum(row.at_peak_bytes for row in case.rows if row.at_peak_bytes)
    assert held == pytest.approx(case.memory.total, rel=0.1)


@pytest.mark.gpu(hardware=True)
def test_a_sustained_run_has_the_gpus_clock_temperature_and_power():
    square = jax.numpy.ones((512, 512))
    run = jaxprof.profile(
        lambda x: x @ x, square, device="gpu", runs=5, rate=100, duration=3, save=False
    )
    (case,) = run.cases
    found = case.sustained
    assert found.no_sensors is None and found.calls.samples + found.dropped == 300
    assert 0 < found.calls.median_ms <= found.calls.p99_ms <= found.calls.max_ms
    ranges = {"clock_mhz": (100, 5000), "temperature_c": (5, 110), "watts": (5, 2000)}
    for name, (low, high) in (ranges | {"memory_bytes": (1e6, 1e13)}).items():
        known = [value for each in found.periods if (value := getattr(each, name)) is not None]
        assert len(known) > 2 and all(low < value < high for value in known), (name, known)
    assert found.is_throttled is not None and case.device_memory.usable > 1e9
    assert "GPU clock" in run.render() and "Power is from NVML" in run.render()
