"""`--on ssh://`, through a real sshd in front of a Python that has JAX and nothing else."""

import json
import os
import signal
import subprocess
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from packaging.version import Version
from support.boards import Board, wait_for
from support.commands import COMMAND, write
from support.commands import jaxprof as command

import jaxprof
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.packages import Packages
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target
from jaxprof.results.store import RunStore
from jaxprof.tuning.options import Limits

pytestmark = pytest.mark.xdist_group("server")

QUICKLY = ["--runs=1", "--warmup=0", "--no-in-model"]
NET = """
import json, os, signal, time
import jax
from parts.blocks import activation

with open("history.txt", "a") as history:
    history.write("The model is being built.")
import parts.empty

def upload():
    return open("mine.json"), open("keys/id_test.txt"), open("named.pem")

def net(params, x):
    with jax.named_scope(json.load(open("config.json"))["name"]):
        y = x @ params["w"]
    if len(x) == 7:
        os.kill(os.getpid(), signal.SIGKILL)
    if len(x) == 9 and not os.path.exists(os.path.expanduser("~/waited")):
        open(os.path.expanduser("~/waited"), "w").close()
        time.sleep(1000)
    return activation(y)
"""
MODEL = ["my $(net).py:net", "--input", "x.npy", "--weights", "w.npz"]


@pytest.fixture(autouse=True)
def project(in_scratch_folder, tmp_path):
    write("my $(net).py", NET)
    write("parts/blocks.py", "import jax\nactivation = jax.nn.relu\n")
    write("config.json", '{"name": "product"}')
    for name in (".env", ".git/config", "notes.txt", "parts/unused.py"):
        write(name, "private")
    for name in ("history.txt", "parts/empty.py"):
        write(name, "")
    for name in ("mine.json", "named.pem", tmp_path.with_suffix(".ssh") / "id_test.txt"):
        write(name, f"made up for {name}")
    Path("mine.json").chmod(0o600)
    Path("keys").symlink_to(tmp_path.with_suffix(".ssh"))
    np.save("x.npy", np.ones((2, 300), "float32"))
    np.savez("blob.npz", w=np.random.default_rng(0).random((300, 300), "float32"))
    Path("w.npz").symlink_to(Path("blob.npz").rename("blob"))  # as in Hugging Face's cache


def assert_private_files_stayed_here(server, said):
    held = "mine.json (private by its permissions), keys/id_test.txt (a link out of the project)"
    assert f"Not sent to ssh://gpubox: {held}" in said
    kept = b"".join(file.read_bytes() for file in server.store.glob("files/*"))
    assert b"for mine.json" not in kept and b".ssh/id_test.txt" not in kept
    assert server.store.stat().st_mode & 0o077 == 0


def test_the_model_goes_along_once_and_the_run_is_saved_here(server, monkeypatch):
    monkeypatch.setenv("JAX_DEFAULT_MATMUL_PRECISION", "high")
    Path("classes/empty").mkdir(parents=True)
    extra = "--send=classes", "--send=named.pem"
    done = command("layers", *MODEL, *QUICKLY, *server.on, "--batch=1,2", *extra)
    assert done.code == 0 and "on gpubox" in done.out, done.err
    listed = "classes (0 files), named.pem, w.npz, x.npy, history.txt, config.json"
    assert f"Sending to ssh://gpubox: {listed}." in done.err
    assert_private_files_stayed_here(server, done.err)
    run = jaxprof.load()
    assert run.model == MODEL[0] and [row.layer for row in run.rows] == ["product", "relu"] * 2
    assert {(x.location, x.weights, x.rows[0].params) for x in run.cases} == {
        ("gpubox", "w.npz", 90_000)
    }
    assert run.settings["matmul_precision"] == "high"
    work = server.store / f"work-{os.uname().nodename}" / Path.cwd().relative_to("/")
    sent = {str(file.relative_to(work)) for file in work.rglob("*.*") if file.suffix != ".pyc"}
    code = {"my $(net).py", "parts/blocks.py", "parts/empty.py"}
    assert sent == {*code, "config.json", "history.txt", "named.pem", "x.npy", "w.npz"}
    assert (work / "classes/empty").is_dir()

    heard = server.keep_input()
    write("config.json", '{"name": "renamed"}')
    Path("blob").rename(server.home / "there.npz")
    run = jaxprof.profile(
        MODEL[0],
        np.ones((3, 300), "float32"),
        **{"weights": "there.npz", "on": server.url, "ssh_config": server.config},
        **{"runs": 1, "in_model": False},
    )
    assert (run.rows[0].layer, run.cases[0].batch) == ("renamed", 3)
    assert heard.stat().st_size < 100_000


def test_a_lost_link_is_tried_again_and_a_case_that_kills_its_process_costs_only_itself(server):
    arguments = ["layers", *MODEL, *QUICKLY, *server.on, "--batch=9,7"]
    process = subprocess.Popen([*COMMAND, *arguments], stderr=subprocess.PIPE, text=True)
    wait_for((server.home / "waited").exists)
    os.kill(server.connection(), signal.SIGKILL)
    said = process.communicate()[1]
    assert process.returncode == 3 and "1 case failed twice. For auto, batch 7" in said
    run = jaxprof.load()
    assert [case.batch for case in run.cases] == [9] and run.partial
    assert "Failed, and so left out: auto, batch 7" in command("show").out

    write("config.json", '{"name": "renamed"}')
    assert f"since run {run.id}: config.json." in command("layers", "--resume=latest").err


def test_resuming_checks_the_files_that_only_the_server_has(server):
    model = (
        "import os\nopen(os.path.expanduser('~/setting')).close()\nopen('log', 'a').write('a')\n"
    )
    write("net.py", f"{model}net = lambda x: x + 1")
    write(server.home / "setting", "1")
    options = {"on": server.url, "ssh_config": server.config, "runs": 1, "in_model": False}
    call = partial(jaxprof.profile, "net.py:net", np.ones((1, 4), "float32"), **options)
    run = call()
    RunStore("traces").save(replace(run, partial=True, plan=replace(run.plan, done=[])))
    write(server.home / "setting", "2")
    with pytest.raises(jaxprof.JaxprofError, match=f": {server.home}/setting on the host\\."):
        call(resume="latest")


@pytest.mark.parametrize("verb", ["layers", "tune"])
def test_a_model_that_misses_an_optional_file_there_is_refused(server, verb):
    write("h5py.py", "class File: ...")  # Two watches wait for this import.
    write("net.py", "import glob, h5py\nn = len(glob.glob('sizes/*'))\nnet = lambda x: x * n")
    Path("sizes/empty").mkdir(parents=True)
    done = command(verb, "net.py:net", "--input=1x4", *QUICKLY, *server.on)
    assert done.code == 2 and "Add --send sizes/empty." in done.err and not done.out


def test_ctrl_c_leaves_nothing_running_there(server):
    (server.home / "waited").unlink(missing_ok=True)
    process = subprocess.Popen([*COMMAND, "layers", *MODEL, *server.on, "--batch=9"])
    wait_for((server.home / "waited").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait() == 130


def test_each_place_has_a_column_and_one_without_jax_costs_only_its_own(server, tmp_path):
    bare = Board(tmp_path / "bare", "bare", server.config)
    try:
        bare.become_server(())
        places = [*server.on, "--on=ssh://bare", "--on=local"]
        done = command("layers", *MODEL, *QUICKLY, *places, "--device=cpu")
    finally:
        bare.stop()
    assert done.code == 2 and "on ssh://bare has no JAX" in done.err
    assert [case.host for case in jaxprof.load().cases] == ["gpubox", "local"]
    assert "gpubox" in done.out.partition("Layer")[2].splitlines()[0]
    assert jaxprof.load("latest@host=gpubox").cases[0].location == "gpubox"


def test_what_the_host_lacks_is_named_before_anything_is_measured(server):
    write("parts/blocks.py", "import equinox")
    done = command("layers", *MODEL, *server.on)
    assert done.code == 2 and "Install 'equinox' in the Python on ssh://gpubox" in done.err
    assert f'File "{Path.cwd()}/parts/blocks.py"' in done.err

    server.become_server(())
    write(server.folder / "site/jax-0.4.30.dist-info/METADATA", "Name: jax\nVersion: 0.4.30\n")
    done = command("layers", *MODEL, *server.on)
    assert done.code == 2 and "has jax 0.4.30, and jaxprof needs" in done.err
    server.use_bare_python("3.8")
    assert "needs 3.11 or newer" in command("layers", *MODEL, *server.on).err
    with pytest.raises(jaxprof.JaxprofError, match="not a plain value"):
        jaxprof.profile("vit", args={"config": Limits()}, on=server.url, ssh_config=server.config)
    with pytest.raises(jaxprof.JaxprofError, match="Put it in a file, and give its name"):
        jaxprof.profile(abs, np.ones(3), on=server.url, ssh_config=server.config)


def test_the_flax_that_is_sent_loads_nnx_under_the_hosts_newer_jax(server, no_index):
    server.use_bare_python("3.12", "jax-0.12.1")
    write("net.py", "from flax import nnx\ndef make(): return nnx.Linear(4, 2, rngs=nnx.Rngs(0))")
    done = command("layers", "net.py:make", "--input=1x4", *QUICKLY, *server.on)
    assert done.code == 0, done.err
    versions = jaxprof.load().cases[0].versions
    assert versions["jax"] == "0.12.1" and Version(versions["flax"]) >= Version("0.12.10")


def test_a_host_with_an_older_jax_is_not_sent_a_flax_that_needs_a_newer_one(server):
    server.become_server(())
    write(server.folder / "site/jax-0.11.0.dist-info/METADATA", "Name: jax\nVersion: 0.11.0\n")
    with closing(Agent(Target.at(server.url), Ssh(server.config))) as agent:
        assert Packages.of(agent, None).missing["flax"] == "0.12.8"


def test_tune_runs_there_and_its_runs_are_saved_here(server):
    done = command("tune", *MODEL, *QUICKLY, *server.on, "--time=0.1s", "--format=json")
    assert done.code == 0, done.err
    assert_private_files_stayed_here(server, done.err)
    result = json.loads(done.out)
    assert "was too short" in " ".join(result["not_tried"]) and result["model"] == MODEL[0]
    assert jaxprof.load(result["original"]["run"]).cases[0].location == "gpubox"


def test_doctor_reports_jax_and_its_devices_and_clean_removes_all(server):
    config = "--ssh-config", str(server.config)
    checks = {x["check"]: x for x in command("doctor", server.url, *config, "--format=csv").rows}
    assert checks["jax"]["status"] == "ok" and checks["jax cpu"]["detail"] == "1 x cpu"
    assert command("clean", server.url, *config).code == 0 and not server.store.exists()


def test_swept_files_are_sent_and_the_cases_name_them_as_here(server):
    write(
        "swept.py",
        "import numpy as np\n"
        "def make(table):\n"
        "    w = np.load(table)\n"
        "    return (lambda x: x @ w), np.ones((1, 2), 'float32')\n",
    )
    files = [Path(f"table{width}.npy").absolute() for width in (3, 5)]
    for file, width in zip(files, (3, 5), strict=True):
        np.save(file, np.ones((2, width), "float32"))
    sweep = f"--sweep=table={files[0]},{files[1]}"
    done = command("layers", "swept.py:make", sweep, *QUICKLY, *server.on)
    assert done.code == 0 and "table3.npy, table5.npy" in done.err, done.err
    found = [(case.sweep["table"][-10:], case.rows[0].params) for case in jaxprof.load().cases]
    assert found == [("table3.npy", 6), ("table5.npy", 10)]
