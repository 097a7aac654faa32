"""`layers --against`, on real git repositories."""

import json
import os
import re
import shlex
import signal
import subprocess
import sys
import time
from dataclasses import replace
from multiprocessing.connection import wait
from pathlib import Path

import pytest
from support.commands import COMMAND, jaxprof_process, write
from support.commands import jaxprof as command
from support.jobs import words
from support.repositories import commit, git
from support.runs import noisy_run, row
from support.samples import ROOT

import jaxprof
from jaxprof.against import pair, run, session
from jaxprof.against.revision import copy_permissions, copy_revision, find_revision
from jaxprof.against.settling import unsettled
from jaxprof.against.side import TimeIsUp
from jaxprof.backends.protocol import Sharing
from jaxprof.backends.xla import runtime
from jaxprof.comparing import evidence
from jaxprof.request import parse_request
from jaxprof.results.timing import Timing

QUICKLY = ("--runs", "5", "--no-alone")
NET = """
import jax, numpy as np
from project.sizes import WIDTH

def net(x):
    with jax.named_scope("product"):
        return x @ np.load("weights/w.npy")[:, :WIDTH]
"""
ARGS = ["net.py:net", "--input", "64x256"]


def contents(folder="."):
    files = [x for x in Path(folder).rglob("*") if x.is_file()]
    return {x: x.read_bytes() for x in files if not {"__pycache__", "traces"} & set(x.parts)}


@pytest.fixture
def repository(tmp_path, monkeypatch):
    """Its package is found as an editable install finds it, and its weights are not tracked."""
    import numpy as np

    for name in ("repository/weights", "temporary"):
        (tmp_path / name).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "repository")
    monkeypatch.setenv("TMPDIR", str(tmp_path / "temporary"))
    monkeypatch.setenv("PYTHONPATH", str(Path("src").absolute()))
    git("init", "--initial-branch=main")
    np.save("weights/w.npy", np.ones((256, 512), "float32"))
    commit({"net.py": NET, "src/project/__init__.py": "", "src/project/sizes.py": "WIDTH = 64\n"})
    return tmp_path


def test_the_guides_command_fails_a_slower_change_in_a_shallow_clone(repository, monkeypatch):
    commit({"README.md": ""})
    git("switch", "--create", "change")
    commit({"src/project/sizes.py": "WIDTH = 128\n"})
    git("clone", "--depth=1", f"file://{Path.cwd()}", "../clone")
    Path("weights").rename("../clone/weights")
    monkeypatch.chdir("../clone")
    monkeypatch.setenv("PYTHONPATH", str(Path("src").absolute()))
    refused = command("layers", *ARGS, "--against", "main")
    fetch = re.search("`(git fetch.*?)`", words(refused.err))[1]
    assert refused.code == 2 and fetch == "git fetch --depth=1 origin main"
    git(*fetch.split()[1:])

    write("src/project/sizes.py", "WIDTH = 512\n")  # This is not committed.
    before = contents()
    guide = (ROOT / "docs/comparing.md").read_text()
    line = re.search(r"run: jaxprof layers net.py:Net --input \S+ (.*) >>", guide)[1]
    done = jaxprof_process("layers", *ARGS, *QUICKLY, *shlex.split(line))
    assert done.code == 1 and done.out.startswith("**The gate fails.**"), done.err
    assert "product is slower in B" in done.out
    assert contents() == before and not list((repository / "temporary").iterdir())
    base, new = (jaxprof.load(name).cases[0] for name in ("previous", "latest"))
    assert (base.rows[0].flops, new.rows[0].flops) == (2 * 64 * 256 * 64, 2 * 64 * 256 * 512)
    last = jaxprof.load()
    assert last.baseline == jaxprof.load("previous").id and last.gate.passed is False
    assert any("product is slower in B" in each for each in last.gate.sentences)
    assert base.whole_model.processes == new.whole_model.processes >= 3
    assert "The two sides took turns" in words(jaxprof.compare("previous", "latest").render())


def test_two_tflite_agents_take_turns_and_do_not_wait_for_each_others_lock(repository, monkeypatch):
    write("src/project/sizes.py", "WIDTH = 32\n")
    monkeypatch.syspath_prepend(Path("src").absolute())
    monkeypatch.setattr(run, "FEWEST_PAIRS", 2)
    done = command("layers", *ARGS, "--runs=5", "--device=tflite", "--against=main", "--format=csv")
    assert int(done.rows[-1]["base_flops"]) == 2 * int(done.rows[-1]["flops"])
    (case,) = jaxprof.load().cases
    (row,) = (row for row in case.rows if row.layer == "product")
    assert (row.alone.processes, row.in_model.processes) == (1, 2)
    assert "from the first pair" in case.notes[-1]


SCRIPT = """
import os, shutil, sqlite3
import jax, numpy as np
from project.sizes import WIDTH

if WIDTH == 64:  # Only the revision does this.
    open("weights/last", "a").write("old")
    os.makedirs("weights/new/run"), os.rename("notes", "renamed"), shutil.rmtree("logs")
    os.remove("weights/w.npy")
    sqlite3.connect("runs.db").execute("create table old (x)")
    assert open("current/sizes.py").read() == "WIDTH = 64\\n"
step = jax.jit(lambda x: x @ np.ones((8, WIDTH), "f"))
while True:
    step(np.ones((8, 8), "f"))
"""


def test_a_scripts_revision_cannot_change_the_files_that_it_shares(repository, monkeypatch):
    commit({"train.py": SCRIPT})
    for name in ("weights/last", "notes", "logs/a/log"):
        write(name, "mine")
    write("runs.db", "")
    Path("current").symlink_to("src/project")
    write("src/project/sizes.py", "WIDTH = 32\n")
    before = contents()
    monkeypatch.syspath_prepend(Path("src").absolute())
    monkeypatch.setattr(run, "FEWEST_PAIRS", 1)
    script = "--script", str(Path("train.py").absolute())
    done = command("layers", *QUICKLY, "--against=HEAD", "--format=json", *script)
    assert done.code == 0, done.err
    model = json.loads(done.out)["rows"][-1]
    assert (model["base_flops"], model["flops"]) == (2 * 8 * 8 * 64, 2 * 8 * 8 * 32)
    assert contents() == before


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--against", "mian"], "git knows no revision 'mian'"),
        (["--against=--all"], "git knows no revision '--all'"),
        (["--fail-above", "5%"], "--fail-above is for --against"),
        (["--against", "main", "--format", "chrome"], "cannot be written as chrome"),
        (["--against", "main", "--on=slurm", "--on=local"], "both versions on one machine"),
    ],
)
def test_bad_options_are_refused(repository, arguments, said):
    done = command("layers", *ARGS, *arguments)
    assert done.code == 2 and said in words(done.err)


def test_a_folder_with_no_repository_and_a_model_that_is_not_in_it_are_refused(repository):
    write("new.py", NET)
    done = command("layers", "new.py:net", "--against", "main")
    assert done.code == 2 and "new.py is not in main" in words(done.err)
    os.chdir(repository / "temporary")
    done = command("layers", "squeezenet", "--against", "main")
    assert done.code == 2 and "needs a git repository" in words(done.err)


PLAIN = "import numpy as np\nmake = lambda: (lambda x: x @ x.T, np.ones(({}, 4), 'f'))\n"


@pytest.mark.parametrize(
    ("old", "said"),
    [
        ("import missing", "Install 'missing'"),
        ("import added", "That revision lacks the project's module 'added'"),
        (PLAIN.format(2), "The inputs differ: 2x4:float32 in main, and 4x4:float32 in the"),
        ("import runpy; make = runpy.run_path('TREE/net.py')['make']", "compared with itself"),
        ("open('TREE/net.py').close()\n" + PLAIN.format(4), "and not the revision's own version"),
        ("import project\n" + PLAIN.format(4), "an installed copy of project"),
    ],
    ids=[
        "does not load",
        "lacks a module",
        "other inputs",
        "runs the working tree",
        "reads it",
        "installed",
    ],
)
def test_a_revision_that_cannot_be_compared_is_refused(repository, monkeypatch, old, said):
    commit({"net.py": old.replace("TREE", str(Path.cwd()))})
    write("net.py", PLAIN.format(4))
    write("added.py", "")
    git("add", "added.py")
    write("../site-packages/project/__init__.py", "")
    monkeypatch.syspath_prepend(repository / "site-packages")
    done = command("layers", "net.py:make", "--runs=1", "--no-in-model", "--against", "main")
    assert done.code == 2 and said in words(done.err), done.err


def test_an_editable_finder_and_a_submodule_lead_to_the_revisions_files(repository):
    git("clone", ".", "../library")
    git("-c", "protocol.file.allow=always", "submodule", "add", "../library", "library")
    commit({".gitattributes": "src export-ignore\n"})
    for folder in ("src", "library/src"):
        write(f"{folder}/project/sizes.py", "WIDTH = 1\n")
    copy = copy_revision(find_revision("main"), repository / "temporary")
    assert (copy / "library/src/project/sizes.py").read_text() == "WIDTH = 64\n"
    assert (copy / "../library/net.py").exists()
    program = f"""
import sys, importlib.util, jaxprof.in_revision
class Finder:
    def find_spec(name, *_):
        file = {str(Path("src/project/__init__.py").absolute())!r}
        return importlib.util.spec_from_file_location(name, file) if name == "project" else None
sys.meta_path.append(Finder)
jaxprof.in_revision.enter()
from project.sizes import WIDTH
print(WIDTH)
"""
    folders = json.dumps([str(Path.cwd()), str(copy)])
    environment = os.environ | {"JAXPROF_REVISION": folders, "PYTHONPATH": ""}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=copy, env=environment)
    assert printed == b"64\n"


def printed_in_revision(repository, program):
    copy = copy_revision(find_revision("main"), repository / "temporary")
    environment = os.environ | {"JAXPROF_REVISION": json.dumps([str(Path.cwd()), str(copy)])}
    program = f"import os, jaxprof.in_revision\njaxprof.in_revision.enter()\n{program}"
    return subprocess.check_output([sys.executable, "-c", program], cwd=copy, env=environment)


def test_an_untracked_package_does_not_hide_the_revisions_module(repository):
    commit({"widths.py": "WIDTH = 64\n"})
    Path("widths.py").unlink()
    write("widths/__init__.py", "WIDTH = 1\n")
    assert printed_in_revision(repository, "import widths; print(widths.WIDTH)") == b"64\n"


def test_the_revision_alters_only_its_own_copy_of_an_untracked_file(repository):
    for name in "abcd":
        write(f"shared/{name}", "mine")

    def states():
        return {
            x: (x.read_text(), x.stat()[:4], x.stat().st_mtime) for x in Path().glob("shared/*")
        }

    before = states()
    program = """
os.symlink("a", "shared/latest")
os.truncate("shared/a", 0), os.chmod("shared/b", 0o400), os.utime("shared/c", (1, 1))
os.link("shared/d", "shared/e"), open("shared/e", "w").close()
print(repr(open("shared/latest").read()))
"""
    assert printed_in_revision(repository, program) == b"''\n" and states() == before


def test_a_module_that_may_have_been_renamed_to_a_private_one_is_private(repository):
    commit({"old.py": ""})
    Path("old.py").rename("new.py").chmod(0o600)
    copy = copy_revision(find_revision("main"), repository / "temporary")
    copy_permissions(Path.cwd(), copy)
    assert not (copy / "old.py").stat().st_mode & 0o077 and (copy / "net.py").stat().st_mode & 0o004


def test_ctrl_c_leaves_no_file_and_no_process(repository):
    ids = repository / "ids"
    commit(
        {"net.py": f"import os, time\nprint(os.getpid(), file=open('{ids}', 'a'))\ntime.sleep(99)"}
    )
    with subprocess.Popen([*COMMAND, "layers", *ARGS, "--against", "main"]) as process:
        while not ids.exists() or len(ids.read_text().split()) < 2:
            assert process.poll() is None
            time.sleep(0.1)
        process.send_signal(signal.SIGINT)
    assert process.returncode == 130 and not list((repository / "temporary").iterdir())
    assert not any(Path("/proc", each).exists() for each in ids.read_text().split())


def test_a_child_whose_parent_was_killed_before_it_started_ends(tmp_path):
    program = (
        "from jaxprof.workers.child_process import *; end_with_parent(-1, 'x'); time.sleep(99)"
    )
    (tmp_path / "x").mkdir()
    assert subprocess.run([sys.executable, "-c", program], cwd=tmp_path).returncode == 1
    assert not (tmp_path / "x").exists()


@pytest.mark.parametrize("loads_in_turn", [False, True])
def test_the_sides_alternate_and_end_their_rounds_together(tmp_path, monkeypatch, loads_in_turn):
    """Stand-ins go through the real pipes: one has more turns, and the other wants more rounds."""
    log = tmp_path / "log"
    program = f"""
import os, sys, time
from jaxprof import turns
name, rounds = sys.argv[1], 0

def load():
    if {loads_in_turn}:
        time.sleep(0.2 if (name == "a") == (rounds == 0) else 0)
        with open({str(log)!r}, "a") as file:
            file.write(name.upper())

load()
while not turns.all_are_done(rounds >= (1 if name == "a" else 2)):
    rounds += 1
    for _ in range(3 if name == "a" else 2):
        turns.pass_on()
        with open({str(log)!r}, "a") as file:
            file.write(name)
load()
"""

    class StandIn:
        def __init__(self, side, *_):
            arguments = [sys.executable, "-c", program, side.name]
            environment = os.environ | side.variables
            self.child = subprocess.Popen(arguments, env=environment, stdout=subprocess.PIPE)
            self.result = lambda _: side.name

        def has_ended_before(self, descriptors, _):
            return wait([*descriptors, self.child.stdout]) == [self.child.stdout]

        def close(self):
            self.child.communicate()

    monkeypatch.setattr(pair, "SideProcess", StandIn)
    sides = [pair.Side(name, None, tmp_path, {}) for name in "ab"]
    sharing, loading = Sharing(loads_in_turn=loads_in_turn), "AB" if loads_in_turn else ""
    assert pair.in_short_turns(sides, sharing, tmp_path, deadline=0) == ["a", "b"]
    assert log.read_text() == loading + "babaa" + "ababa" + loading[::-1]


TIMES = {f"layer{index}": 1.0 for index in range(8)}


def in_turns(slower, noise=0.01):
    """One seed gives both sides the same machine, which drifts by 30%."""
    runs = [
        noisy_run({x: ms * by for x, ms in TIMES.items()}, processes=4, drift=0.3, noise=own_noise)
        for by, own_noise in ((1, 0), (slower, noise))
    ]
    return [replace(run, settings={"turns": "1"}) for run in runs]


def test_pairing_sees_5_percent_through_a_drift_of_30():
    base, slower = in_turns(1.05)
    assert "The model is slower" in jaxprof.compare(base, slower, fail_above="2%").failures[-1]
    (change,) = jaxprof.compare(base, slower).rows[-1].changes
    assert 1.03 < change.low < 1.05 < change.high < 1.07
    unchanged = jaxprof.compare(*in_turns(1), fail_above="2%")
    assert not unchanged.failures and not list(unsettled(unchanged))


@pytest.mark.parametrize(
    ("pairs", "said"),
    [(3, "has no verdict. After 3 pairs"), (2, "2 pairs of processes finished")],
)
def test_a_verdict_that_is_not_settled_in_time_exits_with_2(repository, monkeypatch, pairs, said):
    runs = in_turns(1, noise=0.3) * pairs

    def measure_pair(*_):
        if not runs:
            raise TimeIsUp("The time was up.")
        return [runs.pop(0), runs.pop(0)]

    monkeypatch.setattr(session, "in_short_turns", measure_pair)
    monkeypatch.setattr(session, "pool_cases", lambda cases: cases[0])
    done = command("layers", *ARGS, "--against=main", "--fail-above=2%", "--format=json")
    assert done.code == 2 and said in words(done.err)
    assert json.loads(done.out)["passed"] is None and jaxprof.load("previous").cases


def test_time_ends_a_side_that_hangs_while_loading(repository):
    commit({"net.py": "import time\ntime.sleep(99)"})
    done = command("layers", *ARGS, "--against=main", "--time=0.5s")
    assert done.code == 2 and "while the model was being loaded or compiled in main" in words(
        done.err
    )
    assert not list((repository / "temporary").iterdir())


@pytest.mark.parametrize(
    ("device", "platforms", "installed", "expected"),
    [
        ("cpu", "", "jax_plugins", "at once"),
        ("gpu", "", "", "in turn"),
        ("auto", "", "jax_plugins", "in turn"),
        ("auto", "cuda,cpu", "jax_plugins libtpu", "in turn"),
        ("auto", "cpu", "jax_plugins libtpu", "at once"),
        ("auto", "", "libtpu", None),
        ("tpu", "", "", None),
        ("ssh://board", "", "", None),
    ],
)
def test_a_runtime_says_how_its_device_is_shared(
    monkeypatch, tmp_path, device, platforms, installed, expected
):
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setenv("JAXPROF_CACHE_DIR", "relative")
    monkeypatch.setattr(runtime, "find_spec", lambda name: name if name in installed else None)
    found = pair.sharing_of(parse_request("squeezenet", device=device), tmp_path)
    assert (found and ("in turn" if found.loads_in_turn else "at once")) == expected
    assert not found or found.variables == {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        "JAXPROF_CACHE_DIR": str(tmp_path / "relative"),
    }


CROWDED = """
import os
import jax, numpy as np

def net(x):
    if os.environ.get("SHARES"):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
    return x @ np.ones((4, {}), "f")
"""


def test_from_python_sides_that_do_not_fit_together_take_long_turns(
    repository, monkeypatch, capsys
):
    import numpy as np

    commit({"net.py": CROWDED.format(2)})
    write("net.py", CROWDED.format(8))
    monkeypatch.setattr(run, "FEWEST_PAIRS", 1)
    monkeypatch.setattr(runtime, "sharing", lambda *_: Sharing({"SHARES": "1"}))
    x = np.ones((3, 4), "float32")
    found = jaxprof.compare(
        "net.py:net", x, against="main", fail_flops_above="5%", runs=1, in_model=False, save=False
    )
    assert "The model has more FLOPs in B" in found.failures[-1]
    assert found.tables[0].sides[0].profile.settings["turn_length"] == "process"
    assert "One version ran out of memory while the other" in words(capsys.readouterr().err)
    assert not Path("traces").exists()


def test_python_refuses_a_live_model_and_options_that_have_no_use(repository):
    with pytest.raises(jaxprof.JaxprofError, match="a live object cannot be compared"):
        jaxprof.compare(abs, against="main")
    with pytest.raises(TypeError, match="'batch'"):
        jaxprof.compare("latest", batch=2)


def test_a_time_that_only_one_pair_has_is_judged_as_between_single_runs():
    before, after = ({(0, at): ms + at / 1e4 for at in range(5)} for ms in (0, 0.04))
    raw = evidence.log_ratio_of(before, after)
    found = evidence.PairedPace().judge(raw, (before, after), 1, evidence.PAIRS, is_whole=False)
    assert found.verdict == evidence.SAME


def test_a_footnote_explains_only_the_marks_of_the_rows_that_are_shown():
    def fused(run):
        (case,) = run.cases
        rows = [*case.rows, row(2, "member", Timing(), fused_into="large")]
        return replace(run, cases=[replace(case, rows=rows)])

    runs = [fused(noisy_run({"larger": 9.0, "large": 5.0})) for _ in range(2)]
    found = jaxprof.compare(*runs)
    assert "+N:" in found.render() and "+N:" not in found.render(sort="time", top=1)
