"""Each option is declared once, and means the same on the command line and in Python."""

import inspect
import pickle
import shlex
from dataclasses import asdict, replace
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.commands import jaxprof as command

import jaxprof
from jaxprof.backends.registry import RUNTIMES
from jaxprof.errors import RequestError
from jaxprof.largest.goal import LargestOptions
from jaxprof.options.declaring import options_of
from jaxprof.options.groups import GROUPS
from jaxprof.request import parse_request
from jaxprof.runner.executors.tasks import task_for
from jaxprof.runner.plan import case_names, plan
from jaxprof.workers.places import kinds_of_address
from jaxprof.workers.places.local import HERE
from jaxprof.workers.portable_model import make_portable
from jaxprof.workers.protocol import Site

OPTIONS = {name: option for group in GROUPS for name, option in options_of(group).items()}


def test_profile_has_a_keyword_for_each_option_with_the_same_default():
    parameters = inspect.signature(jaxprof.profile).parameters
    defaults = {name: x.default for name, x in parameters.items() if x.kind == x.KEYWORD_ONLY}
    for name in (*options_of(LargestOptions), "resume", "logdir", "save"):
        del defaults[name]
    assert defaults.keys() == OPTIONS.keys() - {"input_texts"}
    assert parse_request("gpt", **defaults) == parse_request("gpt")
    assert [name for name in defaults if f"\n{name}: " not in unindented_docs()] == []


def unindented_docs():
    return "\n".join(line.strip() for line in jaxprof.profile.__doc__.splitlines())


def test_something_heeds_each_option_and_nothing_heeds_one_that_is_not_there():
    heeded = {name for kind in kinds_of_address() for name in kind.HEEDS}
    for runtime, device in (("xla", "cpu"), ("tflite", "ssh://board")):
        heeded |= RUNTIMES[runtime].heeds(device)
    assert heeded == {name for name, option in OPTIONS.items() if not option.is_always_heeded}


@pytest.mark.parametrize("function", [jaxprof.tune, jaxprof.summary])
@pytest.mark.parametrize("keyword", ["resume", "input_texts", "batches"])
def test_a_keyword_that_a_function_has_no_use_for_is_refused(function, keyword):
    with pytest.raises(TypeError, match=f"{function.__name__}.* keyword argument '{keyword}'"):
        function("squeezenet", **{keyword: "latest"})


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"device": "toy", "threads": 2}, "--threads has no effect on these devices"),
        ({"device": "cpu", "quantize": "int8"}, "--quantize applies only to TFLite"),
        ({"device": "tflite", "data_parallel": 2}, "--data-parallel is for XLA"),
        ({"device": "tflite", "on": "slurm"}, "--on works only with XLA"),
        ({"device": "tflite", "ssh_config": "config"}, "--ssh-config is for a board"),
        ({"device": "cpu", "on": "slurm", "send": "data"}, "--send is for --on ssh://host"),
        ({"on": "ssh://box", "remote_python": "bxo=/bin/python"}, "matches no host of this run"),
        ({"device": "cpu", "on": "ssh://box", "sbatch": {"time": 3}}, "is for --on slurm"),
    ],
)
def test_an_option_that_nothing_heeds_is_refused(toy, options, said):
    with pytest.raises(RequestError, match=said):
        plan(parse_request("squeezenet", **options))


def test_a_back_end_is_given_only_the_options_that_it_heeds():
    request = parse_request("gpt", device=["cpu", "tflite"], quantize="fp16", keep_float="head")
    assert [spec.edge.keep_float for spec in plan(request)] == [(), ("head",)]


def axis_of(values):
    return st.lists(values, min_size=1, max_size=2)


NAMES = st.from_regex(r"[a-c][a-z_]{0,4}", fullmatch=True).filter(lambda x: "dtype" not in x)
LITERALS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.tuples(inner, inner),
    max_leaves=3,
)
KEYWORDS = st.fixed_dictionaries(
    {},
    optional={
        "device": axis_of(st.sampled_from(["cpu", "gpu:1", "tpu"])),
        "batch": axis_of(st.integers(1, 99)),
        "size": axis_of(st.integers(1, 99) | st.tuples(st.integers(1, 99), st.integers(1, 99))),
        "dtype": axis_of(st.sampled_from(["float32", "bf16"])),
        "args": st.dictionaries(NAMES, LITERALS, min_size=1, max_size=2),
        "call_args": st.dictionaries(NAMES, LITERALS, min_size=1, max_size=2),
        "method": NAMES,
        "backward": st.just(True),
        "threads": axis_of(st.integers(1, 8)),
        "runs": st.integers(1, 9),
        "warmup": st.integers(0, 9),
        "repeat": st.integers(1, 9),
        "power": st.floats(0.1, 999),
        "in_model": st.just(False),
        "on": axis_of(st.sampled_from(["LOCAL", "slurm:gpu,debug", "ssh://me@box:22/"])),
    },
)


def as_typed(name, value):
    option = OPTIONS[name]
    if option.typed_as is bool:
        return [option.flag]
    if isinstance(value, dict):
        return [f"{option.flag}={key}={item!r}" for key, item in value.items()]
    if not isinstance(value, list):
        return [f"{option.flag}={value}"]
    texts = ["x".join(map(str, x)) if isinstance(x, tuple) else str(x) for x in value]
    is_repeated = option.typed_as == list[str]
    return [f"{option.flag}={text}" for text in (texts if is_repeated else [",".join(texts)])]


@given(KEYWORDS)
def test_the_command_line_makes_the_request_that_python_does(keywords):
    words = [word for name, value in keywords.items() for word in as_typed(name, value)]
    with mock.patch("jaxprof.runner.run.run", side_effect=RequestError("Enough.")) as run:
        assert "Enough." in command("layers", "gpt", *words).err, shlex.join(words)
    assert replace(run.call_args.args[0], command=None) == parse_request("gpt", **keywords)


def send_specs(specs, site, send, progress):
    send(specs)


@given(KEYWORDS)
def test_the_cases_of_a_request_reach_a_worker_as_they_were_planned(keywords):
    request = parse_request("gpt", **keywords)
    specs, arrived = plan(request), []
    assert len({name.key for name in case_names(request, specs).values()}) == len(specs)
    sent = task_for(specs, send_specs, list, name="1"), Site(make_portable(request.model, None))
    task, site = pickle.loads(pickle.dumps(sent))
    task.work(site, arrived.extend, None)
    for ours, theirs in zip(specs, arrived, strict=True):
        model = replace(ours.model, input_texts=[])
        assert asdict(theirs) == asdict(replace(ours, on=HERE, model=model))


def test_a_cases_key_stays_as_saved_runs_have_it():
    options = {"batch": 2, "size": (6, 10), "threads": 3, "accelerator": "gpu", "dtype": "float16"}
    (spec,) = plan(parse_request("gpt", device="ssh://pi", quantize="int8", **options))
    assert spec.key == (
        "device=ssh%3A%2F%2Fpi&accelerator=gpu+float16&batch=2&dtype=float32&quantize=int8"
        "&size=6&size=10&threads=3"
    )
