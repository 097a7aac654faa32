import pytest
from support.samples import sample
from support.xplanes import MICROSECOND, NvidiaTrace, Plane

from jaxprof.attribution.events import KernelEvent
from jaxprof.attribution.hlo import HloProgram, Instruction
from jaxprof.attribution.tally import Stray, join, tally
from jaxprof.attribution.trace_reader import read_trace
from jaxprof.protos import HloProto, XSpace

# From the samples' own notes: devices with kernels, kernel events, their sum in ms, and the same
# two figures for those that name an instruction.
REFERENCE = {
    "conv_minimal_08": (8, 235, 28.137, 198, 27.551),
    "te_fused_attn": (1, 150, 12.134, 150, 12.134),
    "jax08_attention": (1, 105, 3.846, 87, 3.763),
    "jax08_gemm": (1, 54, 3.476, 42, 3.415),
    "tf_bert_v100": (2, 1330, 29.691, 0, 0),
}


def milliseconds(events):
    """The reference counts it twice where a kernel starts before the last one has ended."""
    return pytest.approx(sum(event.end - event.start for event in events) / 1e9, abs=1e-3)


@pytest.mark.parametrize("name", REFERENCE)
def test_real_gpu_traces_give_their_reference_figures(name):
    trace = read_trace(XSpace.FromString(sample(f"xplane/{name}.xplane.pb").read_bytes()))
    programs = {
        key: HloProgram(HloProto.FromString(hlo).hlo_module) for key, hlo in trace.hlo.items()
    }
    by_device = [
        [event for event in events if not event.name.startswith("Memcpy")]
        for events in trace.events.values()
    ]
    kernels = [event for events in by_device for event in events]
    pairs = [join([event], programs.get(event.program_id))[0] for event in kernels]
    joined = [event for event, source in pairs if isinstance(source, Instruction)]
    found = (sum(map(bool, by_device)), len(kernels), milliseconds(kernels))
    assert REFERENCE[name] == (*found, len(joined), milliseconds(joined))


def test_only_streams_count_and_a_kernel_is_ordered_by_its_launch():
    made = NvidiaTrace("jit_f")
    made.kernel("second.1", 5, gap_us=100)
    made.kernel("first.1", 5, gap_us=-50, stream=15)
    made.copy(2)
    (events,) = read_trace(made.space).events.values()
    assert [(e.hlo_op, e.is_copy) for e in events] == [
        ("second.1", False),
        ("first.1", False),
        ("", True),
    ]


def test_a_cpu_kernel_ends_where_those_that_waited_for_it_begin():
    space = XSpace()
    host = Plane(space, "/host:CPU")
    run = {"run_id": 1, "program_id": 1}
    host.add("caller", "conv", 0, 1, hlo_op="conv", _p=11, **run)  # It hands its work to the pool.
    host.add("caller", "tail", 2, 1, hlo_op="tail", _p=13, **run)
    host.add("pool", "ThreadpoolListener::StartRegion", 5, 0)
    host.add("pool", "unrelated", 6, 2, hlo_op="unrelated", **run)
    host.add("pool", "ThreadpoolListener::StartRegion", 80, 0)
    host.add("pool", "relu", 100, 30, hlo_op="relu", _p=12, **run)
    host.add("pool", "end: relu", 129, 1, _c=12)
    host.add("pool", "end: conv", 131, 1, _c=11)
    host.add("pool", "ThreadpoolListener::StartRegion", 140, 0)
    host.add("pool", "end: tail", 150, 1, _c=13)
    ends = {event.name: event.end / MICROSECOND for event in read_trace(space).events["cpu"]}
    assert ends == {"conv": 100, "tail": 150, "unrelated": 8, "relu": 130}


def execution(**spans):
    events = [
        KernelEvent(name, a * 10**9, b * 10**9, 0, name, run_id=1) for name, (a, b) in spans.items()
    ]
    return join(events, None)


def times_of(counted):
    return {source.name: time for source, time in counted.times.items()}


def test_kernels_that_overlap_share_each_instant_and_gaps_are_idle():
    counted = tally([execution(a=(0, 6), b=(2, 8), c=(3, 4), d=(10, 11))])
    assert times_of(counted) == pytest.approx({"a": 23 / 6, "b": 23 / 6, "c": 1 / 3, "d": 1})
    assert (counted.idle, counted.total) == (2, pytest.approx(11))


def test_the_wait_between_two_executions_is_not_idle():
    counted = tally([execution(a=(0, 1), b=(2, 3)), execution(a=(100, 101))])
    assert (counted.idle, counted.launches[Stray("a", False, "a")]) == (1, 2)


def test_a_loop_without_hlo_counts_once():
    assert times_of(tally([execution(**{"while.1": (0, 9), "a": (1, 8)})])) == {"a": 7}
    assert times_of(tally([execution(**{"while.1": (0, 9), "a": (9, 10)})]))["while.1"] == 9


def test_a_kernel_that_starts_early_on_its_stream_only_waits_and_one_on_another_does_not():
    def times(stream):
        made = NvidiaTrace("jit_f")
        made.kernel("first", 10)
        made.kernel("second", 10, gap_us=-4, stream=stream)
        return times_of(tally([join(read_trace(made.space).events["gpu:0"], None)]))

    assert times(stream=14) == pytest.approx({"first": 0.010, "second": 0.006})
    assert times(stream=15) == pytest.approx({"first": 0.008, "second": 0.008})
