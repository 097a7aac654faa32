"""Records to JSON and back: the fields that are saved of each, and the checks on reading them.

Each saved name is also an attribute that users may read. Names may be added, and none may go.
A type that drops a field keeps it as a property, and `upgrading.py` fills whatever took its place.
"""

from typing import Any, TypeVar

from jaxprof.results.communication import Collective, Mesh, MeshDevice, Span
from jaxprof.results.job import (
    ArgumentChange,
    Capture,
    Compile,
    CompileOrigins,
    FailedAllocation,
    GrowingArrays,
    JobPart,
    LayerMemory,
    LineOperations,
    LiveArrays,
    MemoryGrowth,
    Phase,
    Rise,
    Round,
    Slowdown,
    SlowStep,
    SourceLine,
    SourceLocation,
    StepGroup,
    Steps,
    UnrolledLoop,
)
from jaxprof.results.largest import Largest, TriedValue
from jaxprof.results.method import Method
from jaxprof.results.patterns import Fix, FixSite, MappedSwitch, Patterns, Promotion, SavingScan
from jaxprof.results.profile import (
    Case,
    Excerpt,
    GateResult,
    Kernel,
    Loop,
    Notice,
    Plan,
    Profile,
    Row,
    Tracing,
)
from jaxprof.results.quality import Estimate, Quality, WorstExample
from jaxprof.results.resources import (
    Bandwidth,
    Board,
    Chip,
    Deployment,
    DeviceMemory,
    Memory,
    Peaks,
    Power,
)
from jaxprof.results.row_fields import ROW_FIELDS
from jaxprof.results.search import Candidate, SearchResult
from jaxprof.results.serving import Serving
from jaxprof.results.sustained import Aftermath, Period, SlowerLayer, Sustained, Throttling
from jaxprof.results.timing import Burst, Timing

_NAMES = {
    Profile: """
        model cases id created partial command settings versions machine credit job plan largest
        baseline search gate""",
    GateResult: "passed sentences",
    SearchResult: """
        candidates best nearest meets_limits original_ms original_error original_memory_bytes
        max_error max_memory_bytes error_is_rounding random not_tried partial failure
        suggested_time_s unchecked checked_batch lost_jobs lost_jobs_fix original_compile_ms
        module_file is_emitted emit_failure is_from_host min_agreement original_quality
        original_file_bytes model_file""",
    Candidate: """
        change experiment verdict reason why speedup low high time_ms error memory_bytes gains_ms
        compiler_options keep_float patch patch_folder lines compile_ms parts rules module
        module_lines quality file_bytes""",
    Largest: "name max_memory budget_ms ending tried rejected reason chip",
    TriedValue: "value fits memory_bytes time_ms time_error_ms out_of_memory",
    Plan: "keys done of_cases failed fingerprint has_model_record titles",
    Case: """
        rows device device_name location runtime batch size dtype threads quantize framework mode
        weights inputs whole_model dispatch_floor calibration output_error tracing tf32 deployment
        board power energy_missing memory peaks reference out_of_memory tool notes warnings method
        machine versions loops compiler_options program devices mesh accelerator chip host
        quality preprocessing
        patterns sweep sustained device_memory""",
    Quality: """
        data examples agreement accuracy float_accuracy labelled labels no_accuracy cosine error
        is_finite worst changed calibrated is_held_out""",
    Estimate: "value low high",
    WorstExample: "name error",
    Row: " ".join(ROW_FIELDS),
    Timing: """
        median_ms iqr_ms mean_ms min_ms max_ms p50_ms p90_ms p99_ms samples compile_ms
        stated_error_ms compile_cached first_call_ms bursts""",
    Burst: "process round samples_ms page_faults",
    Kernel: """
        name operation time_ms launches device_kernels also_holds serves own_work shares fenced_ms
        is_estimate collective elements""",
    Patterns: "sites promotions switches scans",
    FixSite: "kind places fixes has_products has_other_products",
    Fix: "name words by_hand usual_gain is_exact is_timed_alone saves_memory saves_flops",
    Promotion: "row source dtype rows is_of_weights",
    MappedSwitch: "source branches rows",
    SavingScan: "source saved_bytes sizes rows",
    Collective: "kind bytes devices axes time_ms wait_ms undone_by",
    Mesh: "axes members shares_cores replicated",
    MeshDevice: "name compute_ms wait_ms lags timeline",
    Loop: "layer iterations each is_estimate",
    Tracing: """
        calls whole_model changed_settings timeline timeline_is_cut is_complete slowdown
        untraced_error_ms excerpt is_paired""",
    Excerpt: "windows share stopped_after_ms",
    Span: "row kernel start_ns duration_ns",
    Notice: "code message advice layers value cause",
    Method: """
        runtime_name is_jaxs_own errors_against_jax name_separator clock keeps_fusion per_kernel
        floor_is_subtracted loops_are_scaled""",
    Deployment: """
        runtime model_bytes signature delegate load_ms memory_peak_bytes memory_before_bytes
        conversion_error measuring_ms adapter adapter_is_software shaders_ms quantization""",
    Board: """
        machine python model os cpu cores power_mode governor clocks_mhz most_clocks_mhz
        temperature_before_c temperature_after_c throttled""",
    Power: "source idle_w model_w is_assumed",
    Memory: "arguments outputs temporaries device_peak donated compiled_for devices",
    Chip: "name source peaks memory_bytes memory_fraction memory_variable recorded_usable",
    DeviceMemory: "usable total",
    Sustained: """
        rate duration_s calls planned_s responses missed dropped first_tenth last_tenth periods
        processor power_source no_sensors is_throttled throttling aftermath""",
    Period: """
        start_s end_s calls median_ms max_ms missed clock_mhz temperature_c watts memory_bytes
        is_throttled""",
    Throttling: "began_s causes temperature_c share before during missed_before missed_during",
    Aftermath: "model_before_ms model_after_ms slower",
    SlowerLayer: "layer before_ms after_ms is_estimate",
    Peaks: "flops_per_s bandwidths is_stated",
    Bandwidth: "size bytes_per_s",
    Capture: "at_ms first_step traced_steps job start",
    JobPart: """
        wall_ms phases lines compiles steps timeline slice_ms device has_cache process processes
        capture
        host notes overlapped_compiling_ms failed_allocations step_at_peak_ms
        slowdowns memory_growth
        serving host_bytes device_bytes""",
    Serving: """
        form decode requests prefills prefill_calls iterations first_result
        first_result_with_compiling iteration call first_result_is_traced iteration_is_traced
        call_is_traced first_result_is_estimate""",
    FailedAllocation: """
        during function place message requested_bytes outcome raised_at call is_step free_bytes
        devices_share_memory memory layers layers_are_estimates no_layers alive
        alive_has_arguments""",
    LayerMemory: "layer by_kind",
    LiveArrays: "place count bytes largest",
    Phase: "name time_ms in_steps_ms calls",
    SourceLocation: "file line function text",
    SourceLine: """
        place activity library idle_ms hidden_ms idle_in_steps_ms hidden_in_steps_ms calls_step""",
    Compile: """
        function place start_ms python_ms xla_ms cause changes count from_cache step origins
        unfinished stopped_by is_control_flow""",
    CompileOrigins: "operations lines modules loops",
    LineOperations: "place operations module",
    UnrolledLoop: "places iterations operations",
    ArgumentChange: "argument what old new",
    Steps: "function count timing groups slow rounds only_traced ahead_ms shared slowed",
    StepGroup: "start_ms count total_ms is_traced is_held",
    SlowStep: "number time_ms cause",
    Round: "steps times_ms",
    Slowdown: """
        since_step last_step before_ms after_ms lasted_ms is_gradual has_ended cause parts layers
        recompiled_at waiting_before waiting_after""",
    Rise: "name before_ms after_ms place is_on_device",
    MemoryGrowth: "is_on_device since_step last_step before_bytes after_bytes lasted_ms arrays",
    GrowingArrays: "place bytes_per_step arrays_per_step",
}
SAVED_FIELDS: dict[type, list[str]] = {kind: names.split() for kind, names in _NAMES.items()}


def saved_values(record: object) -> dict[str, object]:
    return {name: getattr(record, name) for name in SAVED_FIELDS[type(record)]}


_Record = TypeVar("_Record")
_ABSOLUTE_ZERO_C, _TOO_LARGE = -273, 1e30


def decode(expected: type[_Record], value: Any) -> _Record:
    """Builds a record from JSON that may be damaged, checking it against its annotations.

    Raises ValueError, with the place of the first fault.
    """
    import msgspec

    try:
        record = msgspec.convert(value, expected)
    except (msgspec.ValidationError, OverflowError) as error:
        raise ValueError(error) from None
    if expected is not object:
        _check_figures(record, "the value")
    return record


def _least_value(field_name: str) -> float:
    """Only a temperature, the value of a warning or an option, or a cosine can be negative."""
    if field_name in ("value", "low", "high", "compiler_options"):
        return -_TOO_LARGE
    return _ABSOLUTE_ZERO_C if field_name.endswith("_c") else 0


def _check_figures(value: Any, name: str) -> None:
    if type(value) in (int, float):
        if not _least_value(name) <= value < _TOO_LARGE:
            raise ValueError(f"in '{name}', {value!r:.40} is not a count or a time")
    elif type(value) in (list, dict):
        for item in value.values() if type(value) is dict else value:
            _check_figures(item, name)
    elif hasattr(value, "__dataclass_fields__"):
        for field, item in vars(value).items():
            if item is not None:
                _check_figures(item, field)
