"""--script takes a script's step for the model, and `record` keeps its block's."""

import gc
import json
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import jobs
from support.commands import COMMAND, jaxprof_process, write
from support.commands import jaxprof as command
from support.jobs import words

import jaxprof
from jaxprof.job.taking.main_module import script_in
from jaxprof.job.taking.recorded_steps import as_model
from jaxprof.sources.model_spec import Variant
from jaxprof.sources.tracing.call_arguments import arguments_sharing_arrays

X = np.ones((16, 16), "float32")
QUICKLY = ("--runs", "2", "--warmup", "0", "--no-in-model")


def facts(case):
    rows = [(x.layer, x.direction, x.kind, x.flops, x.params, x.bytes) for x in case.rows]
    return rows, case.memory, case.batch, case.devices


def summary_of(script, *options):
    write("train.py", script)
    done = jaxprof_process("summary", "-o", "step.json", "--script", "train.py", *options)
    return done, jaxprof.load("step.json") if done.code == 0 else None


@pytest.mark.parametrize("style", ["LINEN", "NNX", "EQUINOX", "SHARDED"])
def test_a_scripts_step_has_the_rows_flops_and_memory_of_a_factory(style):
    script = getattr(jobs, style)
    done, run = summary_of(script + jobs.MAIN)
    assert "Took call 4 of train_step" in done.err, done.err
    step, *arguments = jobs.defined(script)["make"]()
    if style in ("LINEN", "SHARDED"):  # Its count of steps is an array from the second call on.
        arguments[0], _ = step(*arguments)
    expected = jaxprof.summary(step, *arguments, memory=True)
    assert run.model == "train.py:train_step" and run.cases[0].memory
    assert facts(run.cases[0]) == facts(expected.cases[0])


EFFECTS = """
import os, sys
import jax, jax.numpy as jnp, numpy as np
from jax.experimental import io_callback

def note(what):
    with open(os.path.join(home, "effects"), "a") as file:
        print(what, file=file)
    return np.float32(1)

def main():
    def update(w, x):
        note("traced")
        jax.debug.callback(lambda: note("callback"))
        jax.debug.print("in the step")
        scale = io_callback(lambda: note("io"), jax.ShapeDtypeStruct((), "float32"))
        with jax.named_scope("product"):
            return jnp.tanh(x @ w) * scale

    note(sys.argv[1:])
    print("the script's own output")
    os.makedirs("elsewhere"), os.chdir("elsewhere")
    step, w = jax.jit(update, donate_argnums=0), jnp.ones((16, 16))
    try:
        with jax.default_matmul_precision("bfloat16"), jax.transfer_guard_device_to_host("log"):
            while True:
                w = step(w, np.ones((16, 16), "f"))
    finally:
        jax.effects_barrier()
        note("checkpoint")

home = os.getcwd()
main()
"""


def test_the_scripts_effects_happen_once_and_its_settings_hold():
    write("train.py", EFFECTS)
    own = ["--lr", "3e-4", "--", "--script", "-h"]
    done = jaxprof_process("layers", *QUICKLY, "--format=json", "--script=train.py", "--", *own)
    assert done.code == 0, done.err
    effects = Path("effects").read_text().splitlines()
    expected = [str(own), "traced", *["callback", "io"] * 3, "checkpoint"]
    assert sorted(effects) == sorted(expected)
    assert "the script's own output" in done.err and done.err.count("in the step") == 3
    assert "Its callbacks were not run" in done.err
    run = jaxprof.load()
    assert json.loads(done.out) and run.settings["matmul_precision"] == "bfloat16"
    assert any(row.layer == "product" and row.alone_ms for row in run.cases[0].rows)


TWO_PROGRAMS = """
import sys, time
import jax, numpy as np

assert 'flax' not in sys.modules  # If Flax were importing JAX, importing it would fail.

@jax.jit
def train_step(w, x):
    return w - jax.grad(lambda w: ((x @ w) ** 2).sum())(w)

evaluate = jax.jit(lambda w, x: x @ w)
w, rows = np.ones((4, 4), "f"), lambda count: np.ones((count, 4), "f")
while True:
    for batch in (8, 8, 8, 3):
        w = train_step(w, rows(batch))
    evaluate(w, rows(5))
"""


def test_an_epochs_short_batch_is_passed_over():
    done, run = summary_of(TWO_PROGRAMS, "--batch", "8,16")
    assert "Took call 5 of train_step" in done.err
    assert [case.batch for case in run.cases] == [8, 16]


def test_call_takes_a_later_call_with_its_own_shapes():
    done, run = summary_of(TWO_PROGRAMS, "--program", "train_step", "--call", "32")
    assert "Took call 32 of train_step" in done.err and run.cases[0].batch == 3


def test_program_chooses_a_function_by_its_variable_and_in_a_module():
    write("package/train.py", TWO_PROGRAMS)
    done = jaxprof_process(
        "summary", "--script", "package.train", "--program", "evaluate", "-o", "step.json"
    )
    assert done.code == 0, done.err
    assert jaxprof.load("step.json").cases[0].batch == 5


ONE_LONG_CALL = """
import jax, jax.numpy as jnp, numpy as np

def train(w, x):
    def update(w, _):
        return w - {change}(lambda w: jnp.tanh(x @ w).sum())(w), None
    jax.debug.callback(lambda: open("ran", "w").close())
    return jax.lax.scan(update, w, length=10**6)[0]

jax.jit(train)(np.ones((4, 4), "f"), np.ones((8, 4), "f"))
"""


@pytest.mark.parametrize(("change", "options"), [("jax.grad", []), ("", ["--program", "train"])])
def test_one_long_call_is_taken_before_it_runs(change, options):
    done, run = summary_of(ONE_LONG_CALL.format(change=change), *options)
    assert done.code == 0, done.err
    assert run.model == "train.py:train" and not Path("ran").exists()


def test_a_program_that_is_nowhere_is_refused_without_waiting_for_the_scripts_end():
    done, _ = summary_of(TWO_PROGRAMS, "--program", "train_stpe")
    assert done.code == 2
    assert "Did you mean 'train_step'? These jitted functions ran: train_step." in words(done.err)


@pytest.mark.parametrize(
    ("script", "said"),
    [
        ("print('hello')", "train.py ended before it called a jitted function"),
        ("import os; os._exit(0)", "train.py ended before it called a jitted function"),
        ("1 / 0", "train.py failed with ZeroDivisionError (division by zero) before"),
        ("import argparse; argparse.ArgumentParser().error('no')", "own arguments go after --"),
        ("import time\ntime.sleep(600)", "made no progress for 1 s, at train.py:2, before"),
        ("import os; os.kill(os.getpid(), 9)", "the system killed it"),
        (
            jobs.TINY + "step(x); 1 / 0",
            "before its step reached a steady state. Fix the error above.",
        ),
    ],
)
def test_a_script_that_gives_no_step_gets_the_cause_and_exit_2(script, said):
    done, _ = summary_of(script, "--wait", "1s" if "sleep" in script else "5m")
    assert done.code == 2 and said in words(done.err)
    assert "jaxprof/job" not in done.err


DONATING = """
import os, sys, threading, queue
import jax, jax.numpy as jnp
step = jax.jit(lambda w, x: jnp.tanh(x @ w), donate_argnums=0)
w, x = jnp.ones((16, 16)), jnp.ones((16, 16))
def train():
    global w
    while True:
        w = step(w, x)
"""


@pytest.mark.parametrize(
    ("ending", "said"),
    [
        ("step(w, x)", "ended after 1 call of <lambda>, so call 1 was taken"),
        ("step(w, x); raise MemoryError", "ran out of memory after 1 call"),
        (
            "threading.Thread(target=queue.Queue().get).start()\n"
            "threading.Thread(target=train).start()",
            "Took call 4",
        ),
        ("while True:\n try: train()\n except BaseException: pass", "Took call 4"),
    ],
    ids=["ends", "runs out of memory", "in a thread, beside a stuck one", "catches all"],
)
def test_a_step_is_taken_however_the_script_ends(ending, said):
    done, run = summary_of(DONATING + ending)
    assert said in words(done.err) and run.cases[0].batch == 16


def test_a_script_that_starts_itself_again_is_still_watched():
    again = "os.environ['AGAIN'] = '1'; os.execv(sys.executable, [sys.executable, '-u', *sys.argv])"
    done, _ = summary_of(f"import os, sys\nif 'AGAIN' not in os.environ: {again}\n1 / 0")
    assert "failed with ZeroDivisionError" in done.err
    assert script_in(["python", "-X", "dev", "-m", "train"]) == 3
    assert script_in(["python", "-c", "pass"]) is None


def test_ctrl_c_stops_the_script_and_the_command():
    write("train.py", "import time\nprint('started', flush=True)\ntime.sleep(600)")
    words = [*COMMAND, "layers", "--script", "train.py"]
    with subprocess.Popen(words, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert "Nothing had been measured" in process.stderr.read()
    assert process.returncode == 130


def test_the_commands_process_starts_no_thread_that_could_take_the_scripts_signals():
    modules = "jaxprof.cli.commands, jaxprof.runner.run, jaxprof.tuning.run, jaxprof.reports.tuning"
    code = f"import sys, {modules}; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("layers --script trian.py", "Did you mean 'train.py'?"),
        ("layers --script train.py:step", "--script train.py --program step"),
        ("layers gpt --script train.py", "takes the place of a model"),
        ("layers gpt --program step", "--program is for --script"),
        ("layers --script train.py --repeat 2", "would have to run again"),
        ("layers --script train.py --sweep width=1,2", "--sweep cannot be combined with --script"),
        ("layers --script train.py --resume latest", "--resume cannot be combined with --script"),
        ("summary --script train.py --input 1x2", "--input cannot be combined with --script"),
        ("tune --script train.py --on slurm", "Run the same command on that machine"),
        ("tune --script train.py --batch 1,2", "tune takes one case"),
        ("tune --script train.py --emit json.py", "would hide the module"),
        ("tune", "or give --script train.py"),
    ],
)
def test_bad_options_are_refused_before_the_script_runs(arguments, said):
    write("train.py", "open('ran', 'w')")
    done = command(*arguments.split())
    assert done.code == 2 and said in words(done.err)
    assert not Path("ran").exists()


CRASHING_AT_THE_SECOND_TRIAL = """
import posix, jax, jax.numpy as jnp
from jaxprof.tuning.xla.bench import XlaBench

def trial(*arguments, usual=XlaBench.trial, tried=[]):
    tried.append(arguments)
    return usual(*arguments) if len(tried) == 1 else posix._exit(7)

XlaBench.trial = trial

def main():
    def update(params, x):
        return params - 0.1 * jax.grad(lambda w: jnp.tanh(x @ w).mean())(params)

    step, params = jax.jit(update), jnp.eye(16)
    while True:
        params = step(params, jnp.ones((4, 16)))

main()
"""


def test_tune_names_the_scripts_variable_and_keeps_its_table_if_the_process_is_lost():
    write("train.py", CRASHING_AT_THE_SECOND_TRIAL)
    done = jaxprof_process("tune", "--script", "train.py", *QUICKLY, "--format", "json")
    assert done.code == 3 and "it crashed (exit code 7)" in words(done.err), done.err
    tried = [each for each in json.loads(done.out)["candidates"] if each["speedup"]]
    assert len(tried) == 1 and "tuned_step = jax.jit(\n    step," in tried[0]["lines"]
    assert jaxprof.load().model == "train.py:update"


def recorded(step, *arguments, calls=3):
    with jaxprof.record(skip=100, save=False) as job:
        for _ in range(calls):
            step(*arguments)
    return job


def test_a_recorded_step_has_the_jobs_values_though_the_job_donated_them():
    step = jax.jit(
        lambda w, key, x: w + (x @ w) * jax.random.bernoulli(key, 0.0) + 1, donate_argnums=0
    )
    w, x = jnp.zeros((16, 16)), X.copy()
    with jaxprof.record(skip=100, save=False) as job:
        for _ in range(4):
            w = step(w, jax.random.key(7), x)
    x[:] = 0
    kept = as_model(job).arguments.on_devices().arrays
    assert (kept[0] == 1).all() and kept[1] == jax.random.key(7) and (kept[2] == 1).all()
    assert facts(jaxprof.summary(job).cases[0]) == facts(jaxprof.summary(step, *kept).cases[0])


def test_a_recorded_step_is_traced_under_its_mesh_and_with_its_64_bits():
    def split(x):
        return jax.lax.with_sharding_constraint(x @ x, jax.P("data"))

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")), "data")
    with jax.set_mesh(mesh), jax.enable_x64():
        job = recorded(jax.jit(split), X.astype("float64"))
    (case,) = jaxprof.summary(job, memory=True).cases
    assert (case.memory.devices, case.dtype, jax.enable_x64.value) == (2, "float64", False)


def test_a_function_that_was_compiled_ahead_gets_its_static_arguments_back():
    power = jax.jit(lambda x, count: jnp.linalg.matrix_power(x, count), static_argnums=1)
    with jaxprof.record(skip=100, save=False) as job:
        compiled = power.lower(X, 2).compile()
        compiled(X), compiled(X)
    assert sum(row.flops for row in jaxprof.summary(job).cases[0].rows) == 2 * 16**3


def test_a_batch_that_the_step_fixes_is_refused():
    job = recorded(jax.jit(lambda x: x.reshape(16, 16) @ X), X)
    with pytest.raises(jaxprof.JaxprofError, match="fixes its batch") as refusal:
        jaxprof.summary(job, batch=32)
    assert refusal.value.exit_code == 2


def gradient_step(loss):
    return lambda w, *data: w - jax.grad(lambda w: loss(w, *data))(w)


def indexed(w, data, chosen):
    return gradient_step(lambda w: (data[chosen] @ w).sum())(w)


def time_first(w, x, y):
    return gradient_step(lambda w: ((x @ w).mean((0, 2)) * y).sum())(w)


def microbatches(w, x):
    return gradient_step(lambda w: jax.lax.map(lambda x: (x @ w).sum(), x).sum())(w)


def class_weights(w, x, weighting):
    return gradient_step(lambda w: (x @ w * weighting).sum())(w)


def ones(*shape):
    return np.ones(shape, "float32")


@pytest.mark.parametrize(
    ("step", "data", "resized"),
    [
        (jax.jit(indexed), (X, ones(100, 16), np.arange(4)), [(100, 16), (6,)]),
        (jax.jit(time_first), (X, ones(9, 4, 16), ones(4)), [(9, 6, 16), (6,)]),
        (jax.jit(microbatches), (X, ones(3, 4, 16)), [(3, 6, 16)]),
        (jax.jit(class_weights), (X, ones(16, 16), ones(16)), [(6, 16), (16,)]),
        (
            jax.pmap(gradient_step(lambda w, x: (x @ w).sum()), backend="cpu"),
            (ones(2, 16, 16), ones(2, 4, 16)),
            [(2, 3, 16)],
        ),
    ],
    ids=["indices", "time first", "microbatches", "class weights", "pmap"],
)
def test_the_batch_is_the_axis_that_the_work_follows(step, data, resized):
    traced = as_model(recorded(step, *data)).trace(Variant(batch=6), False)
    assert [x.shape for x in traced.inputs.shapes] == resized


def test_a_step_that_draws_its_own_batch_has_no_largest_one():
    def step(w, data):
        return gradient_step(lambda w: (data[np.arange(4)] @ w).sum())(w)

    arguments = X, ones(100, 16)
    for model in ([recorded(jax.jit(step), *arguments)], [step, *arguments]):
        with pytest.raises(jaxprof.JaxprofError, match="chooses its batch itself"):
            jaxprof.summary(*model, largest="batch", max_memory="1MB")


def test_a_method_is_named_by_its_class_and_what_was_shared_at_first_is_not_donated():
    class Trainer:
        def __init__(self):
            self.evaluate = jax.jit(lambda x: x @ x)

        @partial(jax.jit, static_argnums=0)
        def step(self, state, x):
            w = gradient_step(lambda w: (x @ w).sum())(state["params"])
            return {"params": w, "average": (state["average"] + w) / 2}

    trainer, state = Trainer(), dict.fromkeys(["params", "average"], jnp.asarray(X))
    with jaxprof.record(skip=100, save=False) as job:
        for _ in range(3):
            state = trainer.step(state, X)
    traced = as_model(job).trace(Variant(), False)
    assert traced.source.variable == "Trainer.step" and arguments_sharing_arrays(traced) == {1}
    with jaxprof.record(skip=100, save=False) as job:
        trainer.evaluate(X), trainer.evaluate(X)
    assert as_model(job).variable == "trainer.evaluate"


def test_a_step_that_now_traces_otherwise_is_refused():
    depth = [2]
    job = recorded(step := jax.jit(lambda x: jnp.linalg.matrix_power(x, depth[0])), X)
    depth[0] = 4
    with pytest.raises(jaxprof.JaxprofError, match="different operations from the job's"):
        as_model(job).trace(Variant(), False)
    assert step


def test_a_run_without_its_step_says_what_to_do():
    with pytest.raises(jaxprof.JaxprofError, match="called too few times"):
        jaxprof.tune(recorded(jax.jit(lambda x: x @ x), X, calls=1))
    with pytest.raises(jaxprof.JaxprofError, match="tune --script"):
        jaxprof.tune(jaxprof.load("published:squeezenet-jetson-tx1"))

    def closing_over(data):
        return jax.jit(lambda x: x @ data)

    job = recorded(step := closing_over(jnp.ones((16, 2**15))), X)
    assert jaxprof.summary(job).cases[0].batch == 16
    del step
    jax.clear_caches()
    gc.collect()
    with pytest.raises(jaxprof.JaxprofError, match="has been freed"):
        jaxprof.summary(job)
