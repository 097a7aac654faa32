"""Each fault ends in bounded time with its cause. The fixture checks that nothing runs on."""

import os
import signal
import socket
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from support.boards import wait_for, write_files
from support.commands import COMMAND, in_terminal, plain
from support.commands import jaxprof as command
from support.tflite_models import dense_chain

import jaxprof
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.ssh import Ssh
from jaxprof.hosts.target import Target

pytestmark = pytest.mark.one_python
ENDLESS = ["--runs", "100000000"]


@pytest.fixture(autouse=True)
def little_patience(monkeypatch):
    monkeypatch.setenv("JAXPROF_BOARD_TIMEOUT", "3")


def assert_fails(board, model, code, *words):
    done = command("layers", model, *board.options)
    assert (done.code, done.out) == (code, ""), done.err
    assert all(each in done.err for each in words) and "Traceback" not in done.err, done.err


def replace_in(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def new_key(path):
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", path], check=True)
    return Path(f"{path}.pub").read_text()


def test_an_unknown_host(board, model):
    # A label this long is refused by the resolver itself, so no query leaves the machine.
    replace_in(board.config, "HostName 127.0.0.1", f"HostName {'x' * 70}.invalid")
    assert_fails(board, model, 2, "The host ssh://board is unknown")


def test_a_closed_port(board, model):
    board.stop()
    assert_fails(board, model, 2, "refused the connection")


def test_a_host_that_accepts_and_says_nothing(board, model, monkeypatch):
    monkeypatch.setenv("JAXPROF_BOARD_TIMEOUT", "2")
    with socket.create_server(("127.0.0.1", 0)) as mute:
        replace_in(board.config, f"Port {board.port}", f"Port {mute.getsockname()[1]}")
        assert_fails(board, model, 2, "ssh://board does not answer")


def test_a_refused_key(board, model):
    (board.folder / "user_key.pub").write_text(new_key("other"))
    assert_fails(board, model, 2, "refused your key", "ssh-copy-id")


@pytest.mark.parametrize(("known", "words"), [(True, "has changed"), (False, "is not known")])
def test_a_host_key_that_is_changed_or_new_is_never_accepted(board, model, known, words):
    entry = f"[127.0.0.1]:{board.port} {new_key('other')}" if known else ""
    (board.folder / "known_hosts").write_text(entry)
    assert_fails(board, model, 2, f"The host key of ssh://board {words}")
    assert (board.folder / "known_hosts").read_text() == entry and not board.store.exists()


def test_a_revoked_host_key_is_not_called_new(board, model):
    replace_in(board.folder / "known_hosts", "[127", "@revoked [127")
    assert_fails(board, model, 2, "The host key of ssh://board has been revoked")


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("Ciphers aes128-cbc", "have no algorithm in common"),
        ("LogLevel QUIET\nPubkeyAuthentication no", "refused your key"),
        ("Include {}", "The SSH config for ssh://board is wrong"),
    ],
)
def test_a_setting_that_keeps_ssh_out_is_named(board, model, setting, words):
    open_to_all = board.folder / "included"
    open_to_all.touch()
    open_to_all.chmod(0o666)
    replace_in(board.config, "User board", f"User board\n{setting.format(open_to_all)}")
    assert_fails(board, model, 2, words)


def test_the_boards_own_complaint_is_not_taken_for_one_of_ssh(board, model):
    board.use_python("/bin/false", before="echo 'mount: Connection refused' >&2")
    assert_fails(board, model, 2, "Cannot start Python on ssh://board. It said: mount")


def test_a_run_does_not_become_the_master_of_the_users_other_connections(board):
    replace_in(board.config, "User board", "User board\nControlMaster auto\nControlPath shared")
    with closing(Agent(Target.at(board.url), Ssh(board.config))):
        assert not Path("shared").exists()


def test_ssh_is_given_no_config_and_no_word_on_host_keys():
    words = Ssh().command(Target.at("ssh://me@[::1]:2222"), 20)
    assert words[-7:-1] == ["-l", "me", "-p", "2222", "--", "::1"]
    assert "-F" not in words and "host" not in " ".join(words).lower()


@pytest.mark.parametrize(
    "address",
    [
        "",
        "-oProxyCommand=x",
        "a;b",
        "$(x)",
        "a b",
        "-l@a",
        "me:secret@a",
        "a/path",
        "a:0",
        "a:99999",
    ],
)
def test_an_address_that_could_be_an_option_or_code_is_refused(address):
    with pytest.raises(jaxprof.JaxprofError, match="Cannot read the address"):
        Target.at(f"ssh://{address}")


def test_no_python(board, model):
    (board.folder / "bin" / "python3").unlink()
    assert_fails(board, model, 2, "ssh://board has no Python", "apt install python3")
    assert command("doctor", *board.options[1:]).code == 2


def test_no_wheel_can_be_downloaded(board, model, monkeypatch):
    board.use_bare_python("3.8")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(board.home))
    assert_fails(board, model, 2, "Cannot download tflite-runtime==2.14.0 and numpy<2")
    monkeypatch.setitem(sys.modules, "pip", None)  # As in an environment that uv made.
    assert_fails(board, model, 2, "numpy<2, since this machine's Python has no pip", "ensurepip")


def test_a_disk_that_fills_up_on_the_way(board, tmp_path):
    board.store.mkdir(parents=True)
    (board.store / f"incoming-{os.uname().nodename}").symlink_to("/dev/full")
    model = dense_chain(tmp_path / "large.tflite", width=2048)
    assert_fails(board, model, 3, "The disk of ssh://board is full", "jaxprof clean ssh://board")
    assert [path.name for path in board.store.rglob("*")] == ["files"]


def test_a_home_that_cannot_be_written(board, model):
    (board.home / ".cache").write_text("a file")
    assert_fails(board, model, 3, "Cannot write on ssh://board", "Not a directory")


def test_a_model_larger_than_the_free_memory(jetson, tmp_path):
    write_files(jetson.root, {"proc/meminfo": "MemAvailable: 2000 kB\nSwapFree: 0 kB"})
    model = dense_chain(tmp_path / "large.tflite", width=1024)
    assert_fails(jetson, model, 3, "too little memory on ssh://jetson", "4.2 MB")


def test_activations_that_cannot_be_allocated(board, tmp_path):
    board.use_python(sys.executable, before="ulimit -v 500000")
    model = dense_chain(tmp_path / "wide.tflite", layers=40, rows=2**21)
    assert_fails(board, model, 3, "too little memory on ssh://board", "--batch")


@contextmanager
def measuring(board, model):
    """Gives the command's process, once it has the results of a round."""
    spy = (
        "import sys; from jaxprof.cli import main\n"
        "from jaxprof.backends.tflite.timing.rounds import Readings\n"
        "add = Readings.add\n"
        "Readings.add = lambda s, n, e: (add(s, n, e), n and open('begun', 'w').close())\n"
        "main()"
    )
    arguments = [COMMAND[0], "-c", spy, "layers", model, *board.options, *ENDLESS]
    with subprocess.Popen(
        arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
    ) as run:
        try:
            wait_for(Path("begun").exists)
            yield run
        finally:
            run.kill()


def assert_kept_as_partial(process, code, words):
    out, err = process.communicate(timeout=40)
    assert process.returncode == code and words in err and "Traceback" not in err, err
    run = jaxprof.load()
    assert run.partial and "(partial run)" in out
    assert all(row.alone_ms for row in run.rows if row.is_layer)


def test_an_agent_that_the_kernel_kills_for_memory(jetson, model):
    write_files(jetson.root, {"proc/vmstat": "oom_kill 3"})
    with measuring(jetson, model) as process:
        write_files(jetson.root, {"proc/vmstat": "oom_kill 4"})
        os.kill(jetson.agents()[1], signal.SIGKILL)
        assert_kept_as_partial(process, 3, "too little memory on ssh://jetson: the system killed")


@pytest.mark.parametrize(
    ("victim", "number", "words"),
    [
        (lambda board: board.agents()[1], signal.SIGKILL, "ssh://board was killed (SIGKILL)"),
        (lambda board: board.agents()[0], signal.SIGKILL, "The agent on ssh://board was killed"),
        (lambda board: board.connection(), signal.SIGKILL, "connection to ssh://board was lost"),
    ],
    ids=["worker", "supervisor", "connection"],
)
def test_a_killed_agent_or_a_dropped_connection(board, model, victim, number, words):
    with measuring(board, model) as process:
        os.kill(victim(board), number)
        assert_kept_as_partial(process, 3, words)


def test_a_connection_that_goes_silent_ends_both_sides(board, model):
    with measuring(board, model) as process:
        connection = board.connection()
        os.kill(connection, signal.SIGSTOP)
        try:
            assert_kept_as_partial(process, 3, "did not respond for 3 s")
            board.assert_left_nothing_running()
        finally:
            os.kill(connection, signal.SIGKILL)


def test_an_op_that_outlasts_the_timeout_is_no_silence(board, model):
    with measuring(board, model) as process:
        worker = board.agents()[1]
        os.kill(worker, signal.SIGSTOP)
        with pytest.raises(subprocess.TimeoutExpired):
            process.wait(4)
        process.send_signal(signal.SIGINT)
        assert_kept_as_partial(process, 130, "The run is partial")


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_to_end_keeps_a_boards_layers(board, model, number, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(Path("temporary").absolute()))
    with measuring(board, model) as process:
        process.send_signal(number)
        assert_kept_as_partial(process, 128 + number, "The run is partial")
    assert not any(Path("temporary").iterdir())


def test_a_file_that_was_damaged_on_the_board_is_sent_again(board, model):
    assert command("layers", model, *board.options, "--runs=1").code == 0
    kept = {file: file.read_bytes() for file in board.store.glob("files/*")}
    for file, content in kept.items():
        file.write_bytes(bytes(len(content)))
    assert command("layers", model, *board.options, "--runs=1").code == 0
    assert kept and kept == {file: file.read_bytes() for file in kept}


def test_a_killed_client_leaves_nothing_running(board, model):
    with measuring(board, model) as process:
        assert len(board.agents()) == 2
        process.kill()
        board.assert_left_nothing_running()


def tampered(board, old, new):
    """Rewrites what the agent says, as a broken or hostile board might."""
    script = (
        f"import re, sys\nfor line in sys.stdin: print(re.sub({old!r}, {new!r}, line), flush=True)"
    )
    board.use_python(
        "/bin/sh", "-c", '"$0" "$@" | "$0" -c "$FILTER"', sys.executable, FILTER=script
    )


def test_layers_that_were_finished_before_a_fault_are_kept(board, model):
    tampered(board, r'\{"slice":2.*', '{"fault":"died","detail":"SIGSEGV"}')
    with pytest.raises(jaxprof.JaxprofError, match=r"crashed \(SIGSEGV\)") as caught:
        jaxprof.profile(model, device=board.url, ssh_config=board.config, save=False)
    run = caught.value.profile
    assert run.partial and [row.alone_ms is None for row in run.rows] == [False, False, True]
    assert "unknown: not all were timed" in run.render()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (r'"whole":\[', '"whole":[-1,'),
        (r'"whole":\[', '"whole":[NaN,'),
        (r'"whole":\[', '"whole":["__import__(1)",'),
        (r'"slice":0', '"slice":99'),
        (r'\{"whole".*', '{"fault":"no such kind","detail":""}'),
        (r'\{"whole".*', "cos\\\\nsystem"),
        (r'\{"whole".*', "[" * 10**5),
        (r'"paths":\{', '"paths":{"/etc/passwd":"x",'),
    ],
    ids=["negative", "nan", "text", "index", "kind", "pickle", "deep", "path"],
)
def test_a_reply_that_makes_no_sense_is_refused(board, model, old, new):
    tampered(board, old, new)
    assert_fails(board, model, 3, "sent an invalid reply")


def test_ctrl_c_keeps_a_boards_layers_and_names_the_device_that_was_not_reached(board, model):
    interrupt = (r"Timing[^%]* \d+%", _interrupt_soon)
    arguments = ["layers", str(model), *board.options, "--device=tflite", *ENDLESS]
    code, drawn = in_terminal(*arguments, columns=200, when_shown=interrupt)
    assert code == 130 and "Nothing was measured on tflite" in plain(drawn)
    assert jaxprof.load().partial and jaxprof.load().cases[0].model_ms


def _interrupt_soon(process):
    threading.Timer(1, process.send_signal, [signal.SIGINT]).start()
