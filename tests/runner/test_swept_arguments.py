"""`--sweep`: a case for each value of a constructor's or a factory's argument."""

import gzip
import sys
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
from support.commands import jaxprof as command
from support.commands import write

import jaxprof
from jaxprof.analysis.views import View
from jaxprof.reports.page.data import page_data
from jaxprof.request import parse_request
from jaxprof.results.store import DEFAULT_LOGDIR
from jaxprof.runner.plan import plan
from jaxprof.sources.model_spec import Variant

MODELS = """
import flax.linen as nn, jax, numpy as np

class Net(nn.Module):
    width: int = 4
    depth: int = 1
    size: int = 2

    @nn.compact
    def __call__(self, x, train=False):
        for at in range(self.depth):
            x = nn.Dense(self.width, use_bias=False, name=f"d{at}")(x)
        return nn.Dense(self.size, use_bias=False, name="head")(x)

def make(width=4, context=3, **others):
    w = np.ones((4, width), "float32")
    return (lambda x: x @ w), jax.ShapeDtypeStruct((1, context, 4), "float32")

def needs(rank):
    return make(rank)

def plain(x):
    return x @ x.T

built = Net()
"""
NET = ["net.py:Net", "--input=1x5x3"]
QUICKLY = {"runs": 1, "warmup": 0, "in_model": False, "save": False}
TOO_WIDE = 10**15


@pytest.fixture(autouse=True)
def models(in_scratch_folder):
    write("net.py", MODELS)


def parameters(case):
    return sum(row.params for row in case.rows)


def words(text):
    return " ".join(text.split())


def curves():
    return page_data([jaxprof.load()], View())["runs"][0]["sweeps"]


@pytest.mark.parametrize(
    ("given", "values"),
    [
        ("16,32,64,...,256", (16, 32, 64, 128, 256)),
        ("1e-3, -0.5,true,None,gelu", (0.001, -0.5, True, None, "gelu")),
        ("(3,3),[1,2],'a,b'", ((3, 3), [1, 2], "a,b")),
        ([1, True, 1.0, 1, "1"], (1, True, 1.0, "1")),
        (np.arange(2), (0, 1)),
        (8, (8,)),
    ],
)
def test_values_are_read_as_those_of_arg_and_each_is_a_case(given, values):
    specs = plan(parse_request("net.py:make", sweep={"x": given}))
    assert repr([spec.variant.args for spec in specs]) == repr([(("x", x),) for x in values])
    assert len({spec.key for spec in specs}) == len(values)


def test_what_saved_runs_are_resumed_by_is_unchanged_without_a_sweep():
    (spec,) = plan(parse_request("net.py:make", batch=2, device="cpu"))
    assert (spec.key, spec.title) == ("device=cpu&batch=2", "cpu, batch 2")
    assert repr(Variant(2, (8,))) == "Variant(batch=2, size=(8,), dtype=None)"


def test_flags_multiply_and_the_table_has_every_layer_in_order(toy):
    done = command("layers", *NET, "--sweep=width=2,8", "--sweep=depth=1,2")
    cases = jaxprof.load().cases
    assert [(case.swept, parameters(case)) for case in cases] == [
        ("width=2 depth=1", 10),
        ("width=2 depth=2", 14),
        ("width=8 depth=1", 40),
        ("width=8 depth=2", 104),
    ]
    table = words(done.out)
    assert "# Layer Kind width=2 depth=1 width=2 depth=2 width=8 depth=1 " in table
    assert "1 d1 dense - 1.00 ms - 1.00 ms 2 head" in table
    assert "parameters" not in done.out.splitlines()[0] and "104 parameters" in table
    traces = {file.name for file in Path().rglob("*.xplane.pb")}
    assert len(traces) == 4 and any("width-8-depth-2" in name for name in traces)
    assert [(x["name"], x["title"], x["steps"]) for x in curves()] == [
        ("width", "depth=1", ["2", "8"]),
        ("width", "depth=2", ["2", "8"]),
        ("depth", "width=2", ["1", "2"]),
        ("depth", "width=8", ["1", "2"]),
    ]
    assert {x["name"]: x["ms"] for x in curves()[2]["layers"]}["d1"] == [None, 1.0]


def test_a_summary_has_a_column_of_flops_for_each_value():
    table = words(command("summary", *NET, "--sweep=depth=1,2").out)
    assert "Params depth=1 depth=2" in table and "d1 dense 16 - 160" in table
    assert "depth=2 36 parameters; 360 FLOPs" in table
    grouped = [
        command("summary", *NET, f"--sweep={name}=1,2", "--group=kind").out
        for name in ("width", "depth")
    ]
    assert ["Count" in each for each in grouped] == [True, False]


def test_a_size_that_follows_the_argument_is_no_sweep_of_its_own(toy):
    done = command("layers", "net.py:make", "--sweep=context=16,8", "--batch=1,2")
    assert [case.inputs for case in jaxprof.load().cases] == [
        [f"{batch}x{context}x4:float32"] for context in (16, 8) for batch in (1, 2)
    ]
    assert "context=16 batch 1 context=16 batch 2" in words(done.out)
    assert [(x["name"], x["steps"]) for x in curves()] == [
        *[("context", ["8", "16"])] * 2,
        *[("Batch", ["1", "2"])] * 2,
    ]


def test_an_argument_named_like_a_setting_of_the_case_is_kept_apart(toy):
    assert command("layers", *NET, "--sweep=size=1,7", "--size=6,7").code == 0
    found = [(x.sweep["size"], x.size, parameters(x)) for x in jaxprof.load().cases]
    assert found == [("1", "6", 16), ("1", "7", 16), ("7", "6", 40), ("7", "7", 40)]
    (case,) = jaxprof.load("latest@size=7,case.size=6").cases
    assert (case.sweep, case.size) == ({"size": "7"}, "6")
    assert "@3 case.size=7 size=7" in words(command("show", "latest@size=6").err)


def test_runs_pair_by_their_values_also_after_a_csv(toy):
    kinds = "--sweep=kind='a b=c',(1,2)"
    command("layers", "net.py:make", "--sweep=width=2,8", kinds, "-o", "first.csv")
    first = jaxprof.load()
    assert "width=8 kind='a b=c'" in Path("first.csv").read_text()
    assert command("import", "first.csv").code == 0
    imported = jaxprof.load()
    assert imported.id != first.id
    assert [case.sweep for case in imported.cases] == [case.sweep for case in first.cases]
    command("layers", "net.py:make", kinds, "--sweep=width=16,8")
    comparison = jaxprof.compare(imported, "latest")
    pairs = [[side.case.sweep for side in table.sides] for table in comparison.tables]
    assert pairs == [[{"width": "8", "kind": kind}] * 2 for kind in ("'a b=c'", "(1,2)")]
    chosen = command("compare", "latest@width=8,kind=(1,2)", "latest@width=16,kind=(1,2)")
    assert "Differs: swept width A 8; B 16" in words(chosen.out)


def test_a_sweep_resumes_with_the_same_values_only(toy):
    def interrupt(spec, case):
        if case.sweep["width"] == "8":
            raise KeyboardInterrupt

    toy.before, arguments = interrupt, ["layers", "net.py:make", "--sweep=width=2,8,16"]
    assert command(*arguments, "--sweep=mode=a").code == 130
    toy.before, toy.measured = lambda *_: None, []
    refused = command(*arguments, "--sweep=mode=b", "--resume=latest")
    assert refused.code == 2 and "sweep differ" in refused.err
    done = command("layers", "--resume=latest")
    assert done.code == 0 and len(toy.measured) == 2, done.err
    assert list(map(parameters, jaxprof.load().cases)) == [8, 32, 64]


def test_secret_values_are_nowhere_in_the_output_or_the_log_folder(toy, monkeypatch):
    monkeypatch.setenv("SITE_PASSWORD", "opensesame")
    secrets = ["hunter2hunter", "swordfish9", "hf_aB3dE5fG7hI9jK1lM3", "opensesame"]
    sweeps = ["--sweep=token={},{}".format(*secrets), "--sweep=repo={2},{3}".format(*secrets)]
    done = command("layers", "net.py:make", *sweeps, "--sweep=tokens=128")
    assert done.code == 0 and len(jaxprof.load().cases) == 4, done.err
    assert jaxprof.load().cases[1].swept == "token=***1 repo=***2 tokens=128"
    texts = [done.out, done.err]
    for file in filter(Path.is_file, Path(DEFAULT_LOGDIR).rglob("*")):
        content = file.read_bytes()
        content = gzip.decompress(content) if file.suffix == ".gz" else content
        texts += [file.name, content.decode("latin-1")]
    assert len(texts) > 10 and not any(x[-9:] in text for x in secrets for text in texts)


def test_a_list_of_token_counts_is_no_secret(toy):
    command("layers", "net.py:make", "--sweep=tokens=128,256")
    assert "--sweep=tokens=128,256" in jaxprof.load().command


@pytest.mark.parametrize("work", [jaxprof.summary, jaxprof.profile])
def test_each_values_weights_are_built_once_and_dropped_before_the_next(work):
    made, alive = [], []

    def make(width):
        alive.append(sum(each() is not None for each in made))
        w = jax.numpy.ones((4, width))
        made.append(weakref.ref(w))
        return jax.jit(lambda x: x @ w), np.ones((1, 4), "float32")

    options = QUICKLY if work is jaxprof.profile else {}
    run = work(make, sweep={"width": [2, 3]}, dtype=["float32", "float16"], **options)
    assert alive == [0, 0] and list(map(parameters, run.cases)) == [8, 8, 12, 12]
    assert run.cases[2].reference is None  # Its outputs are not compared with another width's.


def test_a_value_too_large_to_build_costs_only_its_own_case():
    sweep = {"width": [TOO_WIDE, 2]}
    measured = jaxprof.profile("net.py:make", sweep=sweep, **QUICKLY)
    for run in (measured, jaxprof.summary("net.py:make", sweep=sweep)):
        assert [bool(case.out_of_memory) for case in run.cases] == [True, False]
        assert f"width={TOO_WIDE} out of memory: Unable to allocate" in words(run.render())
        assert run.cases[0].rows[0].params is None and f"width={TOO_WIDE}" in run.render("csv")
    assert measured.cases[0].device == measured.cases[1].device and measured.cases[1].model_ms
    done = command("summary", "net.py:make", f"--sweep=width={TOO_WIDE}")
    assert done.code == 3 and "Give --sweep smaller values" in done.err


def test_a_value_that_fails_is_named_and_the_earlier_ones_are_kept(toy):
    done = command("layers", "net.py:make", "--sweep=width=2,-1")
    assert done.code == 2 and "With width=-1: Calling net.py:make failed" in done.err
    assert jaxprof.load().partial and [x.swept for x in jaxprof.load().cases] == ["width=2"]


def test_a_mesh_that_the_file_sets_holds_for_every_value():
    write(
        "meshed.py",
        "import jax\n"
        "jax.set_mesh(jax.make_mesh((1,), ('data',)))\n"
        "seen = []\n"
        "def make(width):\n"
        "    seen.append(jax.sharding.get_mesh().axis_names)\n"
        "    return jax.nn.relu, jax.ShapeDtypeStruct((1, width), 'float32')\n",
    )
    with jax.set_mesh(None):
        jaxprof.summary("meshed.py:make", sweep={"width": [2, 3]})
    assert sys.modules["meshed"].seen == [("data",)] * 2


@pytest.mark.parametrize("name", ["layers", "summary"])
def test_an_argument_that_changes_nothing_is_said(toy, name):
    done = command(name, "net.py:make", "--sweep=batch=1,2", "--sweep=width=2,3")
    assert done.code == 0 and done.err.count("Every value of") == 1
    assert "warning: Every value of batch gives the same operations" in done.err
    assert "give --batch a list" in words(done.err)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ([*NET, "--sweep=widht=1,2"], "Did you mean 'width'? It takes: width, depth, size."),
        ([*NET, "--sweep=batch=1,2"], "no argument 'batch'. To sweep that, give --batch a list."),
        ([*NET, "--sweep=train=true,false"], "an argument of its call"),
        ([*NET, "--sweep=width=1,2", "--arg=width=3"], "given to both --arg and --sweep"),
        ([*NET, "--sweep=width"], "width has no values"),
        ([*NET, "--sweep=width=1,,2"], "has an empty value"),
        ([*NET, "--sweep=16,32"], "needs the name of an argument"),
        ([*NET, "--sweep=width=1,2,...,101", "--batch=1,2"], "202 cases, and the limit is 200"),
        (["net.py:needs", "--sweep=width=1,2"], "no argument 'width'. It takes: rank."),
        (["net.py:plain", "--input=2x2", "--sweep=width=1,2"], "net.py:plain is neither"),
        (["net.py:built", "--input=2x2", "--sweep=width=1,2"], "is built already"),
        (["net.tflite", "--sweep=width=1,2"], "--sweep cannot change a .tflite file"),
    ],
)
def test_bad_input_is_refused_with_its_fix(arguments, said):
    done = command("layers", *arguments)
    assert done.code == 2 and said in words(done.err) and not done.out


def test_objects_are_swept_by_their_names():
    def make(act):
        return act, np.ones((1, 4), "float32")

    run = jaxprof.summary(make, sweep={"act": [jax.nn.relu, jax.nn.gelu]})
    assert [(x.swept, x.rows[0].kind) for x in run.cases] == [
        ("act=relu", "relu"),
        ("act=gelu", "gelu"),
    ]
    with pytest.raises(jaxprof.JaxprofError, match="would both be shown as <lambda>"):
        jaxprof.summary(make, sweep={"act": [lambda x: x, lambda x: -x]})


def test_a_built_in_network_is_swept():
    run = jaxprof.summary("vit", size=16, args={"depth": 1}, sweep={"num_classes": [2, 12]})
    assert parameters(run.cases[1]) - parameters(run.cases[0]) == 10 * 385
