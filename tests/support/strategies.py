"""Hypothesis's strategies for rows and cases. A new plain field of a row is drawn by its type."""

from dataclasses import fields, replace

from hypothesis import strategies as st

from jaxprof.results.communication import Mesh
from jaxprof.results.profile import BACKWARD, FORWARD, Case, Row, Tracing
from jaxprof.results.resources import Chip, Deployment, Held, Peaks, Power
from jaxprof.results.timing import Burst, Timing

_HOSTILE_PIECES = [
    *("=1+1", "@x", "-", "+", "'", '"', '""', ",", ";", "\t", "\n", "\r\n", "\\", " ", "\x00"),
    *("\x1b[31m", "\ufeff", "\u202e", "\u2028", "é", "層", "🙂", "n/a", "true", "1,5", "#", "/"),
    *("layer", "alone_ms", "INFO:", "<script>", "a"),
]
# A cell's outer spaces are dropped when it is read, since people type them after commas.
hostile_texts = (
    st.lists(st.sampled_from(_HOSTILE_PIECES), min_size=1, max_size=4)
    .map(lambda pieces: "".join(pieces).strip(" "))
    .filter(bool)
)
counts = st.integers(0, 10**20)
# Six digits and at most six decimals, which every column can hold.
numbers = st.builds(lambda n, power: n / 10**power, st.integers(0, 999_999), st.integers(0, 6))
timings = st.lists(numbers, min_size=5, max_size=5).map(lambda ms: Timing.of([Burst(0, 0, ms)]))
_sizes = st.integers(1, 4096)
_shapes = st.lists(st.lists(_sizes, max_size=3), max_size=2)
_directions = st.sampled_from([FORWARD, BACKWARD])
_BY_TYPE = {
    int | None: counts,
    float | None: numbers,
    bool | None: st.booleans(),
    str | None: hostile_texts,
}


@st.composite
def rows(draw, index, layer, is_complete):
    """With `is_complete`, no figure is unknown."""

    def maybe(strategy):
        return draw(strategy if is_complete else strategy | st.none())

    values = {
        each.name: maybe(_BY_TYPE[each.type]) for each in fields(Row) if each.type in _BY_TYPE
    }
    alone = replace(
        maybe(timings) or Timing(),
        compile_ms=maybe(numbers),
        compile_cached=maybe(st.booleans()),
        first_call_ms=maybe(numbers),
    )
    in_model = draw(timings)
    return Row(
        index=index,
        layer=layer,
        kind=draw(hostile_texts),
        path=layer.split("/"),
        direction=draw(_directions),
        input_shapes=draw(_shapes),
        output_shapes=draw(_shapes),
        mnk=maybe(st.lists(st.integers(0, 4096), min_size=3, max_size=3)),
        at_peak=draw(st.dictionaries(st.sampled_from([x.value for x in Held]), _sizes, max_size=2)),
        alone=alone,
        alone_on_host=maybe(timings),
        in_model=in_model,
        **values | {"in_model_ms": in_model.median_ms},
    )


@st.composite
def cases(draw):
    is_complete = draw(st.booleans())

    def maybe(strategy):
        return draw(strategy if is_complete else strategy | st.none())

    layers = draw(st.lists(hostile_texts, min_size=1, max_size=2, unique=True))
    texts = ("device", "size", "dtype", "quantize", "mode", "tool", "program", "location")
    devices = maybe(st.integers(2, 64))
    deployments = st.builds(
        Deployment, st.just(""), signature=hostile_texts, load_ms=numbers, memory_peak_bytes=counts
    )
    return Case(
        rows=[draw(rows(index, layer, is_complete)) for index, layer in enumerate(layers)],
        **{name: maybe(hostile_texts) for name in (*texts, "accelerator", "out_of_memory")},
        runtime=draw(hostile_texts),
        batch=maybe(_sizes),
        threads=maybe(_sizes),
        devices=devices,
        mesh=Mesh({"data": devices, "model": 1}) if devices else None,
        whole_model=maybe(timings) or Timing(),
        dispatch_floor=maybe(timings) or Timing(),
        tracing=Tracing(maybe(_sizes)),
        power=maybe(st.builds(Power, hostile_texts, numbers, numbers)),
        deployment=maybe(deployments),
        chip=maybe(st.builds(Chip, hostile_texts, st.just("its data sheet"), st.just(Peaks()))),
    )
