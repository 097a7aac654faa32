"""`--resume`, and runs whose cases come from several kinds of machine."""

import gzip
import json
import os
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from support.commands import NET, NET_ARGS, forgetting_modules_in, write
from support.commands import jaxprof as in_this_process
from support.runs import saved, small_run
from support.samples import ROOT

import jaxprof
from jaxprof.request import parse_request
from jaxprof.results.store import RunStore
from jaxprof.runner.collecting import Collector
from jaxprof.runner.executors.outcomes import Outcome
from jaxprof.runner.new_run import ModelFacts
from jaxprof.runner.plan import plan
from jaxprof.runner.program_digests import ProgramDigest
from jaxprof.sources.files import file_states


def command(*arguments):
    """As in a fresh process, nothing that an earlier model did to `sys.path` is left."""
    with mock.patch.multiple(sys, path=list(sys.path), path_importer_cache={}):
        return in_this_process(*arguments)


@pytest.fixture
def cut_short(toy, monkeypatch):
    """Runs `layers` on three batches, and interrupts it at the second."""

    def before(spec, case):
        if case.batch == 2:
            raise KeyboardInterrupt

    def run(*arguments):
        toy.before = before
        done = command("layers", *arguments, "--batch=1,2,3")
        assert done.code == 130 and "--resume" in done.err, done.err
        toy.before, toy.measured = lambda *_: None, []
        return jaxprof.load()

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # Edits come within a second.
    return run


@pytest.fixture
def partial_run(cut_short):
    write("net.py", f"import helper\n{NET}")
    write("helper.py", "")
    return cut_short(*NET_ARGS, "-o", "first.csv")


def refused(*options):
    """What --resume says, having left the run as it was."""
    before = jaxprof.load()
    done = command("layers", "--resume=latest", *options)
    assert done.code == 2 and not done.out and jaxprof.load() == before, done.err
    return done.err


def assert_resumes(*options):
    done = command("layers", "--resume=latest", *options)
    assert done.code == 0 and [case.batch for case in jaxprof.load().cases] == [1, 2, 3], done.err


def flip_middle_byte(name):
    """Keeps the file's size and its time."""
    facts, content = Path(name).stat(), bytearray(Path(name).read_bytes())
    content[len(content) // 2] ^= 1
    Path(name).write_bytes(content)
    os.utime(name, ns=(facts.st_atime_ns, facts.st_mtime_ns))


@pytest.mark.parametrize("options", [[], [*NET_ARGS, "--batch=1,2,3"]])
def test_only_the_cases_that_it_lacks_are_measured(toy, partial_run, options):
    first = Path("first.csv").read_text()
    assert command("layers", *options, "--resume", "latest").code == 0
    assert [spec.variant.batch for spec in toy.measured] == [2, 3]
    run = jaxprof.load()
    assert (run.id, run.partial, run.cases[0]) == (partial_run.id, False, partial_run.cases[0])
    assert [case.batch for case in run.cases] == [1, 2, 3] and Path(
        "first.csv"
    ).read_text() == first
    assert command("layers", "--resume", "latest").code == 0 and len(toy.measured) == 2


def test_it_refuses_another_model_or_other_options(toy, partial_run):
    def refusal(*options):
        done = command("layers", "--resume", "latest", *options)
        assert done.code == 2 and not toy.measured and jaxprof.load() == partial_run
        return done.err

    assert "args differ" in refusal("--arg", "width=8")
    assert "only one of them has auto, batch 4" in refusal("--batch=1,2,3,4")
    write("helper.py", "WIDTH = 8")
    assert f"The model has changed since run {partial_run.id}: helper.py." in refusal()
    assert (
        "not in the log folder" in command("layers", "--resume", saved(small_run(), "x.json")).err
    )
    assert "No model was given" in command("layers").err


READS_MUCH = """
import importlib, os, sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
import h5py, numpy as np, orbax.checkpoint as ocp
from safetensors.numpy import load_file

def at(*words):
    return os.path.abspath("data/" + ".".join(words))

sys.path[:0] = ["lib", "lib/site-packages"]
importlib.import_module("comp" + "uted")
import installed
load_file(at("a", "safetensors")), h5py.File(at("b", "h5")).close()
ThreadPoolExecutor().submit(np.load, at("large", "npy")).result()
np.memmap(at("mapped", "bin"))  # It opens the file for writing too.
ocp.PyTreeCheckpointer().restore(at("ckpt"))
CLASSES = len(os.listdir(at("classes")))

def net(x):
    Path(at("while", "traced")).read_text()
    if os.path.exists(at("override", "json")):
        Path(at("override", "json")).read_text()
    return x + 1
"""


def test_it_names_any_file_that_the_model_read_and_that_has_changed_anywhere(cut_short):
    import h5py
    import orbax.checkpoint as ocp
    from safetensors.numpy import save_file

    texts = ["lib/computed.py", "lib/site-packages/installed.py", "data/while.traced"]
    texts += ["data/mapped.bin"]
    for name in (*texts, "data/classes/cat", "data/unread.json", "lib/unused.py"):
        write(name, "# text")
    write("model/net.py", READS_MUCH)
    save_file({"w": np.ones(99)}, "data/a.safetensors")
    h5py.File("data/b.h5", "w").close()
    np.save("data/large.npy", np.zeros(9 * 2**20, "uint8"))
    ocp.PyTreeCheckpointer().save(Path("data/ckpt").absolute(), {"w": np.ones(99)})
    chunk = str(next(Path("data/ckpt").glob("ocdbt.*/d/*")))
    cut_short("model/net.py:net", "--input=1x4")

    for name in (*texts, "data/a.safetensors", "data/b.h5", "data/large.npy", chunk):
        flip_middle_byte(name)
        assert f": {name}." in refused()
        flip_middle_byte(name)
    for name, named in {"classes/dog": "classes", "override.json": "override.json"}.items():
        write(f"data/{name}", "new")
        assert f": data/{named}." in refused()
        Path("data", name).unlink()
    Path("lib/computed.py").rename("gone.py")
    assert "lib/computed.py is gone" in refused()
    Path("gone.py").rename("lib/computed.py")
    for name in ("data/unread.json", "lib/unused.py", "notes.txt"):
        write(name, "changed")
    assert_resumes()


WRITES = """
import os, pathlib
import orbax.checkpoint as ocp
with open("history.txt", "a") as history:
    history.write("built")
count = pathlib.Path("count.txt")
count.write_text(count.read_text() + "1")
settings = pathlib.Path("settings.json")
settings.write_text(settings.read_text())
if os.path.exists("cache.bin"):
    open("cache.bin").close()
else:
    open("cache.bin", "w").close()
os.mkdir(f"runs/{len(os.listdir('runs'))}")
checkpointer = ocp.PyTreeCheckpointer()
checkpointer.save(os.path.abspath("ckpt"), {"w": 1.0}, force=True)
checkpointer.restore(os.path.abspath("ckpt"))

def net(x):
    return x + 1
"""


def test_what_the_model_writes_is_no_change_and_nor_is_moving_the_project(cut_short, monkeypatch):
    for name in ("history.txt", "count.txt", "settings.json", "runs/0"):
        write(f"here/{name}", "0")
    write("here/net.py", WRITES)
    monkeypatch.chdir("here")
    cut_short("net.py:net", "--input=1x4")
    monkeypatch.chdir(shutil.move(Path.cwd(), Path.cwd().with_name("there")))
    write("settings.json", "1")
    assert ": settings.json." in refused()  # The model wrote back only what it had read.
    write("settings.json", "0")
    assert_resumes()


STEPS = """
import json, os, shutil
import jax.numpy as jnp
{}

def net(x):
    for _ in range(steps):
        x = activation(x) * scale
    return x
"""
DEFAULTS = "steps, scale, activation = 2, 2.0, jnp.sin\n"


@pytest.mark.parametrize(
    "makes",
    [
        "json.dump(json.load(open('default.json')), open('config.json', 'w'))",
        "shutil.copy('default.json', 'config.json')",
    ],
)
@pytest.mark.parametrize("saves", ["", "json.dump({'scale': scale}, open('config.json', 'w'))"])
def test_a_file_that_the_model_wrote_and_reads_must_not_be_edited(cut_short, makes, saves):
    reads = "scale = json.load(open('config.json'))['scale']"
    start = f"{DEFAULTS}if not os.path.exists('config.json'): {makes}\n{reads}\n{saves}"
    write("net.py", STEPS.format(start))
    write("default.json", '{"scale": 2.0}')
    cut_short("net.py:net", "--input=1x4")
    as_left = Path("config.json").read_text()
    for edited in ('{"scale": 3.0}', '{"scale":   3.0}'):  # If saved again, the second changes.
        write("config.json", edited)
        assert ": config.json." in refused()
    write("config.json", as_left)
    assert_resumes()


def test_a_change_that_is_in_no_file_shows_in_the_traced_program(cut_short):
    start = """
steps = 6 if os.path.exists("deep.flag") else 2
activation, scale = getattr(jnp, os.environ.get("ACTIVATION", "sin")), os.urandom(1)[0] + 2.0
"""
    write("net.py", STEPS.format(start))
    cut_short("net.py:net", "--input=1x4")
    write("deep.flag", "")
    assert "FLOPs, and had" in refused()
    Path("deep.flag").unlink()
    with mock.patch.dict(os.environ, ACTIVATION="cos"):
        assert "it runs different operations" in refused()
    with jax.enable_x64():
        assert "JAX_ENABLE_X64 is True, and was False" in refused()
    with jax.default_matmul_precision("bfloat16"):
        assert "JAX_DEFAULT_MATMUL_PRECISION is bfloat16" in refused()
    assert_resumes()  # although the model has another random number in each build


def test_a_counter_that_an_unsaved_build_has_moved_on_is_no_change(cut_short):
    counts = "count = open('count.txt').read()\nopen('count.txt', 'w').write(count + '1')"
    write("net.py", STEPS.format(DEFAULTS + counts))
    write("count.txt", "")
    cut_short("net.py:net", "--input=1x4")
    write("count.txt", "111")
    assert_resumes()


def test_the_saved_cases_vouch_for_a_run_that_has_no_record_of_its_program(cut_short):
    write("net.py", STEPS.format(DEFAULTS + "steps = int(os.environ.get('STEPS', 2))"))
    cut_short("net.py:net", "--input=1x4")
    (record,) = Path("traces").rglob("model-record.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"programs": {}}))
    with mock.patch.dict(os.environ, STEPS="6"):
        assert "FLOPs, and had" in refused()
    with jax.default_matmul_precision("bfloat16"):
        assert "its matmul precision is bfloat16" in refused()
    assert_resumes()


def test_another_version_of_jax_may_trace_one_model_a_little_differently():
    before = ProgramDigest("jax 1", {}, parameters=72, flops=1000, operations="a", scalars="a")
    now = replace(before, environment="jax 2", flops=1010, operations="b")
    assert now.difference_from(before, compares_machines=False) is None
    assert replace(now, flops=2000).difference_from(before, compares_machines=False)
    assert replace(now, flops=2000).difference_from(before, compares_machines=True) is None
    assert replace(now, parameters=73).difference_from(before, compares_machines=True)


def test_machines_whose_layers_differ_do_not_share_a_table():
    request = parse_request("squeezenet", device="cpu", on=["local", "ssh://box"])
    (here, there), (case,) = plan(request), small_run().cases
    first, *rest = case.rows
    wider = replace(case, rows=[replace(first, output_shapes=[[1, 512]]), *rest])
    model = ModelFacts("net", {})
    outcomes = [Outcome(here, case, model=model), Outcome(there, wider, model=model)]
    result = Collector(request, [here, there], None).collect(outcomes)
    assert len(result.profile.cases) == 1
    assert f"shapes or parameters of {first.layer} differ" in result.failure.cause


def test_it_refuses_another_version_of_the_framework(partial_run, monkeypatch):
    monkeypatch.setattr("flax.__version__", "99")
    assert "/flax." in refused()


WITH_WEIGHTS = "def net(params, x):\n    return x + params['w'][0]\n"


@pytest.mark.parametrize("largest_hashed", [2**30, 1000])
def test_every_byte_of_the_weights_counts(cut_short, monkeypatch, largest_hashed):
    monkeypatch.setattr(file_states, "_LARGEST_HASHED", largest_hashed)
    write("net.py", WITH_WEIGHTS)
    np.savez("w.npz", w=np.ones(9 * 2**18, "float32"))
    cut_short("net.py:net", "--input=1x4", "--weights=w.npz")
    assert "its weights" in refused("net.py:net", "--input=1x4", "--batch=1,2,3")
    flip_middle_byte("w.npz")
    assert ": w.npz." in refused()


def test_a_file_that_is_edited_during_the_build_cannot_be_resumed(cut_short):
    edits = "import os, helper\nos.system('echo A = 2 > ' + helper.__file__)\n"
    write("net.py", edits + NET)
    write("helper.py", "A = 10")
    cut_short(*NET_ARGS)
    assert ": helper.py." in refused()


def test_processes_that_built_different_models_are_not_pooled():
    edits = "import atexit, os\natexit.register(os.system, 'echo A = 2 > setting')\n"
    write("net.py", f"{edits}open('setting').close()\ndef net(x):\n    return x + 1\n")
    write("setting", "A = 1")
    quickly = "--runs=1", "--warmup=0", "--no-in-model"
    done = command("layers", "net.py:net", "--input=1x4", "--repeat=2", *quickly)
    assert done.code == 2 and "changed while it was being measured: setting." in done.err
    assert jaxprof.load().cases[0].whole_model.processes == 1


def test_a_masked_argument_must_be_given_again_and_is_checked_without_being_saved(cut_short):
    write("net.py", "def make(api_token, note):\n    return lambda x: x + 1\n")
    secret, long = "made-up-for-this-test", "n" * 600

    def options(token=secret, note=long):
        return "net.py:make", "--input=1x4", f"--arg=api_token={token}", f"--arg=note={note}"

    run = cut_short(*options())
    said = refused()
    assert "Give the whole command again" in said and f"--resume {run.id}" in said
    assert "args differ" in refused(*options(token=f"{secret}2"), "--batch=1,2,3")
    assert "args differ" in refused(*options(note=f"{long}2"), "--batch=1,2,3")
    assert_resumes(*options(), "--batch=1,2,3")
    saved_files = [file for file in Path("traces").rglob("*") if file.is_file()]
    assert not any(secret.encode() in file.read_bytes() for file in saved_files)
    (record,) = Path("traces").rglob("model-record.json")
    assert record.stat().st_mode & 0o077 == 0
    record.unlink()
    assert "cannot be resumed without" in refused(*options(), "--batch=1,2,3")


OLD_NET = """
import sys
sys.path.insert(0, "lib")
import far
open("config.json").close()
with open("history.txt", "a") as history:
    history.write("built\\n")

def make(api_token):
    return lambda x: x + 1
"""
# What the first release saved for this project, before the model had added to its history.
OLD_FINGERPRINT = "79a38df0d22023cc82ccc7072106b13d"


def test_a_run_with_only_a_fingerprint_is_resumed_unless_a_file_is_newer(cut_short):
    texts = {"net.py": OLD_NET, "lib/far.py": "", "config.json": "{}\n", "history.txt": "old\n"}
    for name, text in texts.items():
        write(name, text)
    token = "made-up-for-this-test"
    run = cut_short("net.py:make", "--input=1x4", f"--arg=api_token={token}")
    folder = RunStore("traces").folder(run.id)
    (folder / "model-record.json").unlink()
    document = json.loads((folder / "profile.json").read_text().replace("***", token))
    document["plan"].pop("has_model_record")
    document["plan"]["fingerprint"], document["created"] = OLD_FINGERPRINT, "2020-01-01T00:00:00Z"
    (folder / "profile.json").write_text(json.dumps(document))

    assert ": lib/far.py." in refused()  # Only its time can vouch for it.
    os.utime("lib/far.py", (0, 0))
    for edited in ("{ }\n", "{}\nmore\n"):
        write("config.json", edited)
        assert "config.json" in refused()
    write("config.json", "{}\n")
    assert "args differ" in refused("--arg=api_token=another")
    assert_resumes()
    assert token not in (folder / "profile.json").read_text()


def test_a_run_that_the_release_cut_short_is_finished_with_its_saved_case_kept():
    write("net.py", "def net(x):\n    return (x * 2).sum(axis=1)\n")
    saved_text = gzip.decompress((ROOT / "tests/data/cut_short.json.gz").read_bytes()).decode()
    document = json.loads(saved_text)
    assert document["plan"]["done"] == ["cpu, batch 1, size (6, 10), dtype float32"]
    write(RunStore("traces").folder(document["id"]) / "profile.json", saved_text)
    (first,) = jaxprof.load().cases
    assert "only one of them has cpu, batch 3, size (6, 10)" in refused("--batch=1,2")
    with jax.default_matmul_precision(None):  # as it was then
        assert_resumes()
    assert jaxprof.load().cases[0] == first and not jaxprof.load().partial


def test_a_python_call_knows_the_files_that_an_earlier_call_imported(toy):
    def before(spec, case):
        if case.batch == 2:
            raise KeyboardInterrupt

    write("net.py", "open('set' + 'ting').close()\ndef net(x):\n    return x + 1\n")
    write("setting", "1")
    call = partial(jaxprof.profile, "net.py:net", np.ones((1, 4), "float32"), batch=[1, 2])
    with forgetting_modules_in(Path.cwd()):
        call()
        toy.before = before
        with pytest.raises(KeyboardInterrupt):
            call()
    write("setting", "2")
    with pytest.raises(jaxprof.JaxprofError, match=r": setting\."):
        call(resume="latest")


def test_a_python_call_is_resumed_with_the_same_array_and_no_other(toy):
    def before(spec, case):
        if case.batch == 2:
            raise KeyboardInterrupt

    write("net.py", NET)
    call, x = partial(jaxprof.profile, "net.py:Net", batch=[1, 2]), np.ones((1, 8, 8, 3), "float32")
    toy.before = before
    with pytest.raises(KeyboardInterrupt):
        call(x)
    toy.before = lambda *_: None
    with pytest.raises(jaxprof.JaxprofError, match="has changed"):
        call(2 * x, resume="latest")
    assert [case.batch for case in call(x, resume="latest").cases] == [1, 2]


def collected(arrivals, **options):
    """Each is a case's place in the plan, its node, and that node's CPU."""
    request = parse_request("squeezenet", device="cpu", **options)
    specs, (case,) = plan(request), small_run().cases
    outcomes = [
        Outcome(
            specs[at],
            replace(
                case,
                batch=specs[at].variant.batch,
                location=node,
                device_name=cpu,
                inputs=["x"],
                machine={"cpu": cpu},
            ),
            model=ModelFacts("net", {}),
        )
        for at, node, cpu in arrivals
    ]
    return Collector(request, specs, RunStore("traces")).collect(outcomes).profile


def test_cases_that_come_in_any_order_are_saved_in_the_planned_one():
    run = collected([(at, "node", "Xeon") for at in reversed(range(20))], batch="1,2,...,20")
    assert jaxprof.load() == run and [case.batch for case in run.cases] == list(range(1, 21))
    assert len(list(Path("traces").rglob("*.xplane.pb"))) == 20


def test_processes_on_unlike_machines_are_not_pooled():
    run = collected([(0, "a", "Xeon"), (0, "b", "EPYC"), (0, "c", "Xeon")], repeat=3)
    assert [(x.location, x.whole_model.processes) for x in run.cases] == [("a+c", 2), ("b", 1)]
    assert "different kinds of machine: a+c (Xeon); b (EPYC)" in run.render() and not run.partial


def test_a_sweep_over_unlike_machines_is_not_read_as_one_and_the_gate_says_so():
    alike = collected([(0, "a", "Xeon"), (1, "b", "Xeon")], batch="1,2")
    mixed = collected([(0, "b", "Xeon"), (1, "c", "EPYC")], batch="1,2")
    assert "Gains to" in alike.render() and "different kinds" not in alike.render()
    assert "Gains to" not in mixed.render() and "different kinds" in mixed.render()
    done = command("compare", "previous", "latest", "--fail-above=10%")
    assert done.err.count("ran on different kinds of machine") == 1 and done.out.count("B/A") == 2
