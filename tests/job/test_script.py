"""The script is the user's: it runs, fails and ends as it would without jaxprof."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from support import jobs
from support.commands import in_terminal, write
from support.commands import jaxprof as command
from support.jobs import TINY, run, words

INSPECTING = """
import json, os, sys, threading
import signal, statistics  # The second is the script's own, and jaxprof imports one too.
facts = [__name__, sys.argv, sys.path, dict(os.environ), sys.stdin.read(), statistics.OWN]
facts += [str(signal.getsignal(number)) for number in signal.valid_signals()]
facts += [signal.set_wakeup_fd(-1), [*signal.pthread_sigmask(signal.SIG_BLOCK, [])]]
facts += [sorted(os.listdir("/dev/fd")), repr(sys.exit), "rich" in sys.modules]
print(json.dumps([*facts, threading.active_count(), getattr(sys, "customised", None)]))
sys.exit(7)
"""


@pytest.mark.parametrize("form", [["tools/train.py"], ["-m", "tools.train"]])
def test_a_script_without_jax_sees_what_python_gives_it_and_is_told(form):
    write("tools/train.py", INSPECTING)
    write("site/sitecustomize.py", "import sys; sys.customised = True")
    for folder in (".", "tools")[len(form) == 1 :]:
        write(f"{folder}/statistics.py", "OWN = 1")
    arguments = [*form, "--steps", "a b", "-m", "--help", "--", "$(x)"]
    jaxprof_script = str(Path(sys.executable).with_name("jaxprof"))
    plain, profiled = (
        subprocess.run(
            [*start, *arguments],
            input="typed",
            capture_output=True,
            text=True,
            env=os.environ | {"PYTHONPATH": "site", "LC_ALL": "C.UTF-8"},
        )
        for start in ([sys.executable], [jaxprof_script, "run"])
    )
    assert json.loads(profiled.stdout) == json.loads(plain.stdout)
    assert profiled.returncode == plain.returncode == 7
    assert "never called JAX" in profiled.stderr and not Path("traces").exists()


def test_a_job_computes_the_same_numbers_and_uses_its_own_cache():
    cache = {
        "JAX_COMPILATION_CACHE_DIR": "cache",
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    script = jobs.LINEN + jobs.MAIN + "    _, state, x, y = make()\n    train_step(state, x, y)\n"
    script += "    print(jax.tree.leaves(state.params)[0].is_deleted())\n"
    write("train.py", script)
    plain = subprocess.run(
        [sys.executable, "train.py"], capture_output=True, text=True, env=os.environ | cache
    )
    entries = sorted(Path("cache").iterdir())
    done, job = run(script, "-o", "table.txt", **cache)
    assert (done.code, done.out) == (0, plain.stdout) and done.out.endswith("True\n")
    assert sorted(Path("cache").iterdir()) == entries
    assert all(each.from_cache == each.count for each in job.job[0].compiles)
    assert {case.program for case in job.cases} >= {"train_step", "eval_step"}
    assert "wide" in Path("table.txt").read_text() and not job.partial


@pytest.mark.one_python
def test_keras_fit():
    done, job = run(jobs.KERAS, "--format", "csv")
    (part,) = job.job
    assert (part.steps.function, part.steps.count) == ("train_step", 13)
    (again,) = (each for each in part.compiles if each.is_again and each.step == 12)
    assert (again.changes[0].old, again.changes[0].new) == ("64x32", "5x32")
    assert {row["direction"] for row in done.rows} == {"forward", "backward"}
    assert {(row["program"], row["batch"], row["params"]) for row in done.rows} == {
        ("train_step", "64", "")
    }
    assert "(optimizer)" in {row["layer"] for row in done.rows}


WORKERS = """
import multiprocessing, queue, threading, warnings
from absl import app, flags

RATE = flags.DEFINE_float("rate", 0, "")

def load(number):
    return np.full((128, 128), number, "float32")

def fill(batches):
    while True:  # It would keep Python from exiting.
        batches.put(load(1))

def main(_):
    global x
    warnings.simplefilter("ignore")
    step(x)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(method, RATE.value, [float(step(each)[1]) for each in pool.map(load, [1])])
    threading.Thread(target=fill, args=[batches := queue.Queue(2)]).start()
    x, count, donating = jax.numpy.asarray(x), 0, jax.jit(step.__wrapped__, donate_argnums=0)
    try:
        while True:
            batches.get()
            x, count = donating(x)[0], count + 1
    finally:
        print("saving", count, x.sum())

if __name__ == "__main__":
    app.run(main)
"""


def test_steps_stops_a_script_with_flags_and_workers_before_a_step():
    done, job = run(TINY + WORKERS, "--steps", "10", "--skip=4", arguments=["--rate", "0.5"])
    assert done.code == 0 and "Traceback" not in done.err
    assert done.out == "fork 0.5 [16384.0]\nspawn 0.5 [16384.0]\nsaving 11 16384.0\n"
    assert job.job[0].steps.count == 14 and not job.partial
    assert len(command("runs", "--format=csv").rows) == len(job.cases)
    assert "--steps stopped the script after 14 steps" in words(done.err)


SAVING = """
import multiprocessing, threading
from concurrent.futures import ThreadPoolExecutor

def write_slowly(name):
    with open(name, "w", buffering=1) as file, ThreadPoolExecutor(1) as pool:
        for _ in range(15):
            file.write(pool.submit(lambda: time.sleep(0.1) or "x\\n").result())

def write_late(name):
    time.sleep(2)
    open(name, "w").write("whole")

def load(batches):
    while True:  # It would keep Python from exiting.
        batches.put(1)

def train():
    try:
        for number in range(100):
            step(x)
            if number == 3:
                threading.Thread(target=write_slowly, args=["checkpoint"]).start()
                threading.Thread(target=write_late, args=["by a thread"], daemon=True).start()
                pool.apply_async(write_late, ["by a process"])
    finally:
        print("stopped")

context = multiprocessing.get_context("fork")
pool = context.Pool(1)
context.Process(target=load, args=[context.Queue(2)]).start()
"""
IN_A_THREAD = """
try:
    (thread := threading.Thread(target=train)).start()
    thread.join()
    print("saving the final model")
finally:
    print("left")
"""


@pytest.mark.one_python
@pytest.mark.parametrize(
    ("main", "out"), [("train()", "stopped\n"), (IN_A_THREAD, "stopped\nleft\n")]
)
def test_steps_waits_for_what_is_saving_and_not_for_a_loader(main, out):
    done, job = run(TINY + SAVING + main, "--steps=2")
    assert (done.code, done.out, job.partial, job.job[0].steps.count) == (0, out, False, 5)
    written = [Path(name).read_text() for name in ("checkpoint", "by a thread", "by a process")]
    assert written == ["x\n" * 15, "whole", "whole"]
    assert "did not wait" not in done.err  # The pool's idle threads are not taken for work.


STARTING_AGAIN = """
import os, sys
if "AGAIN" not in os.environ:
    os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | {"AGAIN": "1"})
try:
    sys.exit(2)
except SystemExit:
    pass
"""


def test_a_script_may_start_itself_again_and_have_modules_that_are_named_like_pythons():
    for name in ("statistics", "yaml"):
        write(f"{name}.py", f"OWN = True\nprint('{name} ran')")
    script = STARTING_AGAIN + TINY + "for _ in range(6):\n    step(x)\n"
    done, job = run(script + "import statistics\nprint(statistics.OWN)", PYTHONPATH=".")
    assert done.out == "statistics ran\nTrue\n" and "yaml ran" not in done.err
    assert [case.program for case in job.cases] == ["step"]
    assert (done.code, job.partial, job.job[0].notes) == (0, False, [])


@pytest.mark.one_python
def test_the_tables_go_to_a_terminal():
    write("train.py", TINY + "step(x)\nprint('mine')")
    code, drawn = in_terminal("run", "--no-save", "train.py", columns=100)
    assert code == 0 and drawn.index("mine") < drawn.index("Wall time")


def test_an_error_shows_the_scripts_own_traceback_and_the_run_is_saved():
    script = TINY + "for _ in range(8):\n    step(x)\nstep(x[:3])\n"
    done, job = run(script)
    plain = subprocess.run([sys.executable, "train.py"], capture_output=True, text=True)
    assert done.code == plain.returncode == 1 and done.err.startswith(plain.stderr)
    assert job.partial and job.job[0].notes == ["The job ended with TypeError."]
    assert [case.program for case in job.cases] == ["step"]


EVALUATING_FIRST = """
train_step = jax.jit(jax.grad(lambda x: step(x)[0].sum()))
for _ in range(20):
    step(x)
try:
    for _ in range(20):
        train_step(x)
finally:
    sys.exit(3)
"""


@pytest.mark.one_python
def test_steps_waits_for_the_training_to_begin():
    done, job = run(TINY + EVALUATING_FIRST, "--steps=2", "--skip=0")
    assert done.code == 3 and (job.job[0].steps.function, job.job[0].steps.count) == ("<lambda>", 2)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["trian.py"], "Did you mean 'train.py'?"),
        (["python", "train.py"], "Leave out the word python"),
        (["package.train"], "jaxprof run -m package.train"),
        (["--steps", "0", "train.py"], "--steps cannot be 0"),
        (["--skip", "-1", "train.py"], "--skip cannot be -1"),
        (["-o", "train.py", "train.py"], "-o would overwrite train.py"),
        (["--logdir", "train.py/x", "train.py"], "Cannot write to the log folder"),
    ],
)
def test_bad_input_is_refused_before_the_script_starts(arguments, said, monkeypatch):
    write("train.py", "")
    monkeypatch.setattr(os, "posix_spawn", None)
    done = command("run", *arguments)
    assert done.code == 2 and said in words(done.err)


TRAINING = "def {}():\n    for _ in range(2):\n        open('trained', 'w').close()\n    {}\n"


@pytest.mark.parametrize(
    ("script", "model"),
    [
        ("for _ in range(2):\n    open('trained', 'w').close()\n", "train.py"),
        (TRAINING.format("main", "pass") + "main()\n", "train.py"),
        (TRAINING.format("main", "return 0"), "train.py:main"),
        (TRAINING.format("main", "return a, b") + jobs.MAIN, "train.py:main"),
        (TRAINING.format("fit", "pass") + "if __name__ == '__main__': fit()", "train:fit"),
    ],
)
def test_layers_points_a_script_to_run_and_does_not_train(script, model):
    write("train.py", script)
    done = command("layers", model)
    assert done.code == 2 and not Path("trained").exists()
    assert ("jaxprof run train.py" if ".py" in model else "jaxprof run -m train") in words(done.err)


def test_a_factory_that_is_called_main_is_still_a_model():
    write(
        "net.py",
        "import numpy as np\ndef main():\n    return (lambda x: x @ x), np.eye(2)\n" + jobs.MAIN,
    )
    assert command("summary", "net.py:main").code == 0


COMPUTING_WHILE_TRACED = """
@jax.jit
def scaled(x):
    with jax.ensure_compile_time_eval():
        scale = float(jax.numpy.cos(0.0))
    print("traced", file=open("log", "a"))
    return (x @ x) * scale

for _ in range(6):
    scaled(x)
"""


def test_a_step_that_computes_arrays_while_it_is_traced_has_its_table_where_it_is_asked_for():
    done, job = run(TINY + COMPUTING_WHILE_TRACED + "print('mine')", "--format=table")
    assert done.out.startswith("mine\n") and "Wall time" in done.out
    assert [case.program for case in job.cases] == ["scaled"]
    assert Path("log").read_text() == "traced\n"
