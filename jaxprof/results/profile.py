"""A run: its cases, and their rows. Every back end makes these, and every report reads them."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, TypeVar

from jaxprof.errors import RequestError
from jaxprof.results import rendering
from jaxprof.results.communication import Collective, Mesh
from jaxprof.results.communication import Span as Span
from jaxprof.results.job import JobPart
from jaxprof.results.largest import Largest
from jaxprof.results.method import Method
from jaxprof.results.patterns import Patterns
from jaxprof.results.quality import Quality
from jaxprof.results.resources import Board, Chip, Deployment, DeviceMemory, Memory, Peaks, Power
from jaxprof.results.search import SearchResult
from jaxprof.results.sustained import Sustained
from jaxprof.results.timing import Timing
from jaxprof.results.warning_codes import WarningCode

FORWARD, BACKWARD = "forward", "backward"

UNUSED_ROW = "(unused)"
NOT_BUILT_ROW = "(not built)"  # the one row of a swept model that was too large to build
# What a training step does beside its model.
LOSS_ROW, OPTIMIZER_ROW = "(loss)", "(optimizer)"
# Time in the compiled model that is no layer's: the compiler's own copies, kernels that could
# not be named, the gaps between kernels, and the call itself.
OVERHEAD_ROWS = ("(layout)", "(other)", "(idle)", "(call)")
LAYOUT_ROW, OTHER_ROW, IDLE_ROW, CALL_ROW = OVERHEAD_ROWS
WAITING_ROWS = (IDLE_ROW, CALL_ROW)  # in which no kernel runs
# The kind of an imported row that is a copy or a transpose, and keeps its source's name.
LAYOUT_KIND = "layout"

# The code of a warning that what was measured is not quite the user's program.
DEPARTURE: Final = "not-as-written"

# The location of a case from one of a job's processes is this, and then the process's number.
PROCESS_PREFIX = "process "

# A row's power counts as an estimate once this much of its time had no reading of its own.
ESTIMATED_SHARE = 0.1

# XLA's errors are from at most this many values of each output.
SAMPLED_VALUES = 2**14

RowKey = tuple[str, str]  # a row's direction and layer

_Number = TypeVar("_Number", int, float)


@dataclass(frozen=True)
class Kernel:
    """One instruction of the compiled model, with its time and launches in one call.

    A kernel with no launches is a loop or a cond, whose time is the gaps between its kernels.
    """

    name: str
    operation: str
    time_ms: float
    launches: int = 1
    device_kernels: list[str] = field(default_factory=list)  # a GPU's own names for the launches
    also_holds: list[str] = field(default_factory=list)  # the other layers fused into it
    serves: str | None = None  # the one layer that a layout change is for
    # If the kernel holds the matmuls or convolutions of several layers: its row's part of the work.
    own_work: float | None = None
    # Each such layer's part of the kernel's time. If this is empty, the kernel's row has it all.
    shares: dict[str, float] = field(default_factory=dict)
    # What the layers took when they were kept apart. If that is unknown, the shares go by FLOPs.
    fenced_ms: float | None = None
    is_estimate: bool = False  # Tracing slowed the kernel, so it has a part of an untraced time.
    # For a collective, `time_ms` is what no compute hides, and the shares go by bytes.
    collective: Collective | None = None
    elements: int | None = None  # of the largest array that a layout change reads or writes

    @property
    def is_shared_work(self) -> bool:
        """Whether the kernel holds the matmuls or convolutions of several layers."""
        return bool(self.shares) and not self.collective


@dataclass(frozen=True)
class Loop:
    """A while loop, or a long call's scan, that is inside no other loop."""

    layer: str  # the label of its row, or its place in the code
    iterations: int | None  # in one call of the model; None if they were not counted
    each: Timing = field(default_factory=Timing)  # one iteration in the model, with its layers
    is_estimate: bool = False


@dataclass(frozen=True)
class Excerpt:
    """Only part of a long call was traced, and the rows are worked out from that part."""

    windows: int  # inside the job's own call; 0 if the model ran with its loops cut short
    share: float  # of the call's kernels, that was traced
    stopped_after_ms: float | None = None  # if the call had not ended when the recording did


@dataclass(frozen=True)
class Tracing:
    """Where a case's in-model times came from."""

    calls: int | None  # that were traced whole; None if the times are totals over a trace
    whole_model: Timing = field(default_factory=Timing, repr=False)  # while it was traced
    changed_settings: dict[str, str] = field(default_factory=dict)
    timeline: list[Span] = field(default_factory=list, repr=False)  # of one typical call
    timeline_is_cut: bool = False
    is_complete: bool = True  # False if lost events or unseen branches leave rows unknown
    # How many times as long the kernels took while traced, where rows have untraced times instead.
    slowdown: float | None = None
    untraced_error_ms: float = 0.0  # the standard error of the untraced times
    excerpt: Excerpt | None = None
    # Whether each traced call has an untraced one of its round, by which the rows lose their drift.
    is_paired: bool = False


@dataclass(frozen=True)
class Row:
    """One layer. Times, FLOPs and bytes are totals over its calls. None is unknown.

    Each field has an entry in `ROW_FIELDS`, which says how it is added up and exported.
    """

    index: int
    layer: str
    kind: str
    path: list[str] = field(default_factory=list)
    operation: str | None = None
    occurrence: int = 1
    direction: str = FORWARD
    calls: int | None = 1
    input_shapes: list[list[int]] = field(default_factory=list)
    output_shapes: list[list[int]] = field(default_factory=list)
    compute_dtype: str | None = None
    params: int | None = None
    flops: int | None = None
    bytes: int | None = None
    mnk: list[int] | None = None  # its largest matmul or convolution, as a matmul
    settings: dict[str, list[int]] = field(default_factory=dict, repr=False)  # such as a stride
    weight_bytes: int | None = None
    output_bytes: int | None = None  # of one call
    temp_bytes: int | None = None  # the compiler's, for the layer alone
    saved_bytes: int | None = None  # what its backward pass keeps of the forward one
    live_bytes: int | None = None  # all that is held while it runs, if layers run one by one
    alone: Timing = field(default_factory=Timing)  # The case's method says how it was timed.
    noisy: bool | None = None
    on_floor: bool | None = None
    # Where `alone` is the device's own time, the same calls by the host's clock.
    alone_on_host: Timing | None = field(default=None, repr=False)
    in_model_ms: float | None = None
    in_model: Timing = field(default_factory=Timing, repr=False)  # in each traced call
    fused_into: str | None = None  # the layer whose row holds most of this one's work
    fused_into_direction: str | None = None  # of that row, if it is not this one's
    kernels: list[Kernel] = field(default_factory=list, repr=False)
    # Its output against the case's reference: the RMS of the difference over that of its values,
    # and the largest difference over their range. Both include what earlier layers added.
    error: float | None = None
    max_error: float | None = None
    weight_dtype: str | None = None
    ran_by: str | None = None  # xnnpack, builtin, external or gpu, or several joined by +
    watts: float | None = None  # of the whole device, while it runs this layer
    watts_estimated: bool | None = None  # if so, `watts` is the whole model's power
    in_model_estimated: bool | None = None  # The time is a share of a kernel or an untraced time.
    in_place: bool | None = None  # whether it overwrites an array that it is given
    within: str | None = None  # the row of the outermost while loop, cond or shard_map around it
    # Its collectives on one device. The exposed part, which no compute hides, is in `in_model_ms`.
    comm_ms: float | None = None
    comm_exposed_ms: float | None = None
    comm_wait_ms: float | None = None  # of `comm_ms`, for the slowest device
    comm_bytes: int | None = None
    comm_estimated: bool | None = None  # The row has a share of a combined collective.
    compute_estimated: bool | None = None
    # One device's part, where `flops` and `bytes` are those of several.
    device_flops: int | None = None
    device_bytes: int | None = None
    own_error: float | None = None  # of the model's output, if only this layer is quantised
    # The layer's buffers at the compiled model's memory peak: in all, and by what they hold.
    at_peak_bytes: int | None = None
    at_peak: dict[str, int] = field(default_factory=dict, repr=False)
    recomputed_flops: int | None = None  # of `flops`, those that a remat does again
    lower_bound_ms: float | None = None  # on the case's `chip`
    source: str | None = None  # FILE:LINE in the user's code
    fix: str | None = None  # the name of the rule that may speed the row up
    least_flops: int | None = None  # of a block with no `flops`: those of its layers that have some

    @property
    def is_layer(self) -> bool:
        return self.layer != UNUSED_ROW and self.layer not in OVERHEAD_ROWS

    @property
    def is_update(self) -> bool:
        """Whether this is the optimiser's row, which comes after both passes."""
        return self.layer == OPTIMIZER_ROW

    @property
    def label(self) -> str:
        return label_of(self.layer, self.direction)

    @property
    def key(self) -> RowKey:
        """What sets the row apart from its case's other rows."""
        return self.direction, self.layer

    @property
    def host_key(self) -> RowKey | None:
        """The key of the row that this layer was fused into."""
        direction = self.fused_into_direction or self.direction
        return None if self.fused_into is None else (direction, self.fused_into)

    @property
    def alone_ms(self) -> float | None:
        """The median time of the layer run by itself."""
        return self.alone.median_ms

    @property
    def compute_ms(self) -> float | None:
        """The row's time in the model, without communication."""
        if self.in_model_ms is None:
            return None
        return max(round(self.in_model_ms - (self.comm_exposed_ms or 0), 6), 0.0)

    @property
    def is_merged(self) -> bool:
        """Whether the row has no time of its own, because another row holds all of its work."""
        return self.fused_into is not None and self.in_model_ms is None and self.own_ms is None

    @property
    def own_ms(self) -> float | None:
        """The time of this layer's work and no other's, as nearly as it is known."""
        if self.alone.typical_ms is not None or self.fused_into:
            return self.alone.typical_ms
        return self.in_model_ms

    @property
    def energy_mj(self) -> float | None:
        return None if self.watts is None or self.own_ms is None else self.watts * self.own_ms


@dataclass(frozen=True)
class Notice:
    """A warning about a case, with what to do about it. Its sentences are for people only."""

    code: WarningCode
    message: str
    advice: str
    layers: tuple[str, ...] = field(default=(), compare=False)  # the labels of the rows concerned
    value: float | None = field(default=None, compare=False)  # the figure that raised the warning
    cause: str | None = field(default=None, compare=False)  # if its code can have several


@dataclass(frozen=True)
class Case:
    """The model on one device, at one batch, size and dtype."""

    rows: list[Row] = field(repr=False)
    device: str | None = None
    device_name: str | None = None
    location: str | None = None  # where it ran
    runtime: str | None = None  # what ran it
    batch: int | None = None
    size: str | None = None
    dtype: str | None = None
    threads: int | None = None
    quantize: str | None = None
    framework: str | None = None
    mode: str | None = None
    weights: str | None = None
    inputs: list[str] = field(default_factory=list)
    whole_model: Timing = field(default_factory=Timing, repr=False)
    dispatch_floor: Timing = field(default_factory=Timing, repr=False)
    calibration: Timing = field(default_factory=Timing, repr=False)
    # The largest difference between the layers run in order and the whole model, as a fraction
    # of the largest output.
    output_error: float | None = None
    tracing: Tracing | None = field(default=None, repr=False)  # None without in-model times
    tf32: bool | None = None  # whether float32 matmuls and convolutions may round to TF32
    deployment: Deployment | None = field(default=None, repr=False)  # of a model in a file
    board: Board | None = field(default=None, repr=False)
    power: Power | None = field(default=None, repr=False)
    energy_missing: str | None = None  # why there is no `power`, if energy was asked for
    memory: Memory | None = field(default=None, repr=False)
    peaks: Peaks | None = field(default=None, repr=False)
    reference: str | None = None  # the earlier case that its rows' errors are against
    out_of_memory: str | None = None  # If the case did not fit: why. Nothing was measured.
    tool: str | None = None  # the other profiler that measured it, whose times are in `alone`
    notes: list[str] = field(default_factory=list)
    warnings: list[Notice] = field(default_factory=list)
    method: Method = field(default_factory=Method, repr=False)
    # Where the case ran, and with what. If these are empty, the run's own apply.
    machine: dict[str, str] = field(default_factory=dict, repr=False)
    versions: dict[str, str] = field(default_factory=dict, repr=False)
    loops: list[Loop] = field(default_factory=list, repr=False)
    compiler_options: dict[str, str] = field(default_factory=dict)  # the model's own
    program: str | None = None  # the jitted function that it is, of those in a trace
    devices: int | None = None  # how many devices ran the case
    mesh: Mesh | None = field(default=None, repr=False)  # if several devices ran the case
    accelerator: str | None = None  # cpu or gpu, on a device that may have both
    chip: Chip | None = field(default=None, repr=False)  # what a summary's lower bounds are for
    host: str | None = None  # its location, where the run has the same case from another too
    patterns: Patterns = field(default_factory=Patterns, repr=False)
    # The swept arguments of the constructor or factory, with each value as it would be typed.
    sweep: dict[str, str] = field(default_factory=dict)
    sustained: Sustained | None = field(default=None, repr=False)
    device_memory: DeviceMemory | None = field(default=None, repr=False)
    quality: Quality | None = field(default=None, repr=False)  # on --data
    preprocessing: str | None = None  # how pictures became its input, in words

    @property
    def is_built(self) -> bool:
        return not self.rows or self.rows[0].layer != NOT_BUILT_ROW

    @property
    def swept(self) -> str | None:
        """The swept arguments, as in `width=32 depth=2`."""
        return format_sweep(self.sweep) or None

    @property
    def label(self) -> str:
        """What sets the case apart from the run's other cases."""
        facts = [
            self.program,
            self.location if self.location != "local" and not self.board else None,
            self.device,
            "gpu" if self.accelerator == "gpu" else None,
            f"{self.devices} devices" if self.mesh and not self.is_one_of_several else None,
            self.signature,
            self.swept,
            f"batch {self.batch}" if self.batch else None,
            self.size,
            self.quantize or self.dtype,
        ]
        return ", ".join(filter(None, facts))

    @property
    def hardware(self) -> tuple[object, ...]:
        """Equal for cases from one kind of machine, whose times can be pooled or read together."""
        cpu = (self.machine.get("cpu"), self.machine.get("cores")) if not self.is_on_gpu else ()
        return self.device_name, self.versions.get("jaxlib"), self.machine.get("XLA_FLAGS"), *cpu

    @property
    def is_one_of_several(self) -> bool:
        """Whether the case has only some of a program's devices: an import's, or a process's."""
        return bool(self.mesh and 0 < len(self.mesh.members) < (self.devices or 1))

    @property
    def is_imported_trace(self) -> bool:
        """Whether nothing is known of the model but what a trace says."""
        return self.tracing is not None and self.model_ms is None and not self.inputs

    @property
    def communicates(self) -> bool:
        return any(row.comm_ms or row.comm_bytes for row in self.rows)

    @property
    def signature(self) -> str | None:
        """Which of a .tflite file's several signatures ran."""
        return self.deployment.signature if self.deployment else None

    @property
    def delegate(self) -> str | None:
        return self.deployment.delegate if self.deployment else None

    @property
    def adapter(self) -> str | None:
        """The name of the GPU, where that is an accelerator beside the device's CPU."""
        return self.deployment.adapter if self.deployment else None

    @property
    def runtime_version(self) -> str | None:
        """The runtime's name and version, or only its name where `versions` has the rest."""
        return self.deployment.runtime if self.deployment else self.runtime

    @property
    def load_ms(self) -> float | None:
        return self.deployment.load_ms if self.deployment else None

    @property
    def peak_memory_bytes(self) -> int | None:
        """The peak of the process that loaded the model, or else of the device's allocator."""
        if self.deployment:
            return self.deployment.memory_peak_bytes
        return self.memory.device_peak if self.memory else None

    @property
    def memory_bytes(self) -> int | None:
        """What the compiled model needs, or else what the process that loaded it took."""
        return self.memory.total if self.memory else self.peak_memory_bytes

    @property
    def memory_measure(self) -> str | None:
        """What `memory_bytes` is. Figures of two measures cannot be compared."""
        if self.memory_bytes is None:
            return None
        if self.memory:
            return f"{self.method.runtime_name}'s buffers"
        return f"{self.tool}'s peak" if self.tool else "the process's peak"

    @property
    def energy_mj(self) -> float | None:
        """The energy of one call of the whole model, with the idle draw."""
        watts = self.power.model_w if self.power else None
        return None if watts is None or self.model_ms is None else watts * self.model_ms

    @property
    def statistic(self) -> str:
        """Which statistic the rows' times alone are: `median`, `mean` or `min`."""
        return next(filter(None, (row.alone.statistic for row in self.rows)), "median")

    @property
    def has_alone(self) -> bool:
        return any(row.alone.statistic for row in self.rows)

    @property
    def has_backward(self) -> bool:
        return any(row.direction == BACKWARD for row in self.rows)

    @property
    def platform(self) -> str | None:
        return self.device.partition(":")[0] if self.device else None

    @property
    def is_on_gpu(self) -> bool:
        return (self.device or "").startswith("gpu")

    @property
    def busy_ms(self) -> float | None:
        """The time of one call's kernels, without the gaps between them."""
        if self.in_model_ms is None:
            return None
        rows = [row for row in self.rows if row.layer not in WAITING_ROWS]
        kernels = [kernel for row in rows for kernel in row.kernels]
        gaps_ms = sum(kernel.time_ms for kernel in kernels if not kernel.launches)
        return sum(row.in_model_ms or 0.0 for row in rows) - gaps_ms

    @property
    def launches(self) -> int:
        return sum(kernel.launches for row in self.rows for kernel in row.kernels)

    @property
    def throughput(self) -> float | None:
        """Examples in a second, or calls if the batch is unknown."""
        return (self.batch or 1) * 1000 / self.model_ms if self.model_ms else None

    @property
    def model_ms(self) -> float | None:
        """The median time of the whole model."""
        return self.whole_model.median_ms

    @property
    def tail(self) -> Timing:
        """The calls that give the model's p99 and longest call. A scaled excerpt has none."""
        if self.sustained:
            return self.sustained.calls
        return Timing() if self.tracing and self.tracing.excerpt else self.whole_model

    @property
    def layers_ms(self) -> float | None:
        """The sum of the layers' times alone, if every layer has one."""
        return total(
            row.alone.typical_ms for row in self.rows if row.is_layer and not row.is_merged
        )

    @property
    def rows_ms(self) -> float | None:
        """The sum of the times that shares go by, with the bracketed rows."""
        if self.tracing:
            return self.in_model_ms
        timed = [row for row in self.rows if row.is_layer or row.layer in OVERHEAD_ROWS]
        return total(row.alone.typical_ms for row in timed if not row.is_merged)

    @property
    def in_model_ms(self) -> float | None:
        """The sum of the in-model column, with its bracketed rows."""
        if not (self.tracing and self.tracing.is_complete):
            return None
        return sum(row.in_model_ms or 0.0 for row in self.rows)

    @property
    def excess(self) -> float | None:
        """By what fraction the rows are over the whole model. It is negative if they are short."""
        return self.rows_ms / self.model_ms - 1 if self.rows_ms and self.model_ms else None

    def time_per_call(self, row: Row) -> float | None:
        time_ms = self.time_of(row)
        return time_ms / row.calls if time_ms is not None and row.calls and row.is_layer else None

    def time_of(self, row: Row) -> float | None:
        """The time that shares and sorting go by: in the model where that was measured."""
        return row.in_model_ms if self.tracing else row.alone.typical_ms


@dataclass(frozen=True)
class Plan:
    """What a run set out to measure, so that it can be resumed. Each case is known by a key."""

    keys: list[str]
    done: list[str]
    of_cases: list[str]  # the key of each of the run's cases
    failed: dict[str, str] = field(default_factory=dict)  # why each case that was given up failed
    fingerprint: str | None = None  # of the model's files
    titles: dict[str, str] = field(default_factory=dict)  # by key, how messages name each case
    has_model_record: bool = False  # whether its files' and options' digests are saved beside it

    def failures(self) -> list[tuple[str, str]]:
        """The title of each case that was given up, and why. An older run's keys are its titles."""
        return [(self.titles.get(key, key), reason) for key, reason in self.failed.items()]


@dataclass(frozen=True)
class GateResult:
    """What `layers --against` made of a run and its baseline."""

    passed: bool | None  # None if it could not judge
    sentences: list[str]


@dataclass(frozen=True, repr=False)
class Profile(rendering.Renderable):
    """One run. It prints as its table, and renders as one in a notebook."""

    model: str
    cases: list[Case]
    id: str | None = None  # None if it was not saved
    created: str | None = None
    partial: bool = False  # it was interrupted, or a later case failed
    command: list[str] | None = None
    settings: dict[str, str] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)
    machine: dict[str, str] = field(default_factory=dict)
    credit: str | None = None  # whose figures these are, if they were published
    job: list[JobPart] = field(default_factory=list)  # one for each process of a whole job
    plan: Plan | None = None
    largest: Largest | None = None  # the search that chose its one case
    baseline: str | None = None  # the ID of the run that `tune` or --against measured it against
    search: SearchResult | None = None  # of the `tune` that ended with this run
    gate: GateResult | None = None

    @property
    def rows(self) -> list[Row]:
        """The rows of every case, in order."""
        return [row for case in self.cases for row in case.rows]

    def render(
        self,
        format: str = "table",
        *,
        sort: str = "order",
        top: int | None = None,
        depth: int | None = None,
        kernels: bool = False,
        columns: str | Sequence[str] | None = None,
        group: str | None = None,
        filter: str | Sequence[str] | None = None,
    ) -> str:
        """The run as `table`, `csv`, `json`, `md`, `html`, `chrome` or `deeppool` text."""
        return rendering.profile_text(
            self,
            format,
            sort=sort,
            top=top,
            depth=depth,
            kernels=kernels,
            columns=columns,
            group=group,
            filter=filter,
        )

    def to_pandas(
        self,
        *,
        depth: int | None = None,
        group: str | None = None,
        filter: str | Sequence[str] | None = None,
    ) -> Any:
        """A DataFrame with the CSV's rows and columns. It needs pandas."""
        return rendering.profile_frame(self, depth=depth, group=group, filter=filter)


def total(values: Iterable[_Number | None]) -> _Number | None:
    """The sum, which is unknown if any part of it is."""
    numbers = list(values)
    return None if None in numbers else sum(n for n in numbers if n is not None)


def most(values: Iterable[_Number | None]) -> _Number | None:
    """The largest of the values that are known."""
    return max((value for value in values if value is not None), default=None)


def label_of(layer: str, direction: str) -> str:
    is_plain = direction == FORWARD or layer == OPTIMIZER_ROW
    return layer if is_plain else f"{layer} ({direction})"


def is_bracketed(layer: str) -> bool:
    """Whether jaxprof made up this name, as it does `(loss)` and `(idle)`."""
    return layer.startswith("(")


def format_shape(shape: Iterable[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_sweep(values: Mapping[str, str]) -> str:
    return " ".join(f"{name}={text}" for name, text in values.items())


def parse_shape(text: str) -> list[int]:
    return [int(digits) for digits in re.findall(r"\d{1,12}", text)]


# A larger model is refused, since measuring it would take hours.
MOST_LAYERS = 50_000


def check_layer_count(model: str, count: int, fix: str) -> None:
    if count > MOST_LAYERS:
        raise RequestError(f"{model} has {count:,} layers, and the limit is {MOST_LAYERS:,}.", fix)
