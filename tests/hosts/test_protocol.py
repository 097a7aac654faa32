"""Seeded damage to a real conversation, in each direction. It ends in a table or a clear error."""

import hashlib
import importlib
import io
import json
import random
import re
import shlex
import shutil
import sys
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import pytest
from support.commands import jaxprof as command

from jaxprof.backends.tflite import device
from jaxprof.errors import JaxprofError
from jaxprof.hosts import agent, link, replies
from jaxprof.hosts.faults import AgentFault, explain
from jaxprof.hosts.ssh import RUN_FIRST_LINE, Ssh
from jaxprof.hosts.target import Target

pytestmark = pytest.mark.one_python
wire, worker = (importlib.import_module(f"jaxprof.edge.{name}") for name in ("wire", "worker"))

BOARD = Target.at("ssh://board")
PYTHON = shlex.join([sys.executable, "-c", RUN_FIRST_LINE])
ODD_VALUES = (
    *(None, True, 0, -1, 0.5, 1e-320, 2**64, 9e29, 10**400, float("nan"), float("inf")),
    *("", "7", "\ud800", "\x1b[2J\0", "{0}[/]", "x" * 10**4, "٣"),
    *([], [[]], [0], [None], [10**29] * 500, {}, {"": {}}, {"9" * 5000: [1]}, {"99": [1]}),
)


@pytest.fixture
def run_instead_of_ssh(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("JAXPROF_BOARD_TIMEOUT", "20")

    def use(script):
        monkeypatch.setattr(Ssh, "command", lambda *_: ["sh", "-c", f"read -r python; {script}"])

    return use


def with_damaged_bytes(rng, data):
    start = rng.randrange(len(data))
    end = start + rng.choice([1, 1, 8, len(data)])
    flipped = bytes([data[start] ^ 1 << rng.randrange(8)])
    return rng.choice(
        [
            data[:start] + flipped + data[start + 1 :],
            data[:start] + data[end:],
            data[:start] + rng.choice([b"\n", b"\0", b"\xff", rng.randbytes(9)]) + data[start:],
            data[:end] + data[start:],
        ]
    )


def places_in(value):
    if isinstance(value, dict | list):
        for key in list(value) if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places_in(value[key])


def with_a_wrong_value(rng, line):
    message = json.loads(line.partition(wire.MARK)[2])
    holder, key = rng.choice(list(places_in(message)))
    if rng.random() < 0.15:
        del holder[key]
    else:
        holder[key] = rng.choice(ODD_VALUES)
    return wire.encode(message)


def with_a_damaged_line(rng, lines, *other_ways):
    index = rng.randrange(len(lines))
    ways = [lambda rng, line: line * rng.choice([0, 2]), with_damaged_bytes, *other_ways]
    return [*lines[:index], rng.choice(ways)(rng, lines[index]), *lines[index + 1 :]]


@pytest.fixture
def replay(run_instead_of_ssh):
    """Records what the agent says to a command. Gives its lines, and a way to say others."""

    def record(
        *arguments,
    ):
        run_instead_of_ssh(f"{PYTHON} | tee said")
        assert command(*arguments).code == 0
        said = Path("said").read_bytes().splitlines(keepends=True)
        lines = with_sensors([line for line in said if line.strip() and b'{"sent"' not in line])

        def play(others):
            # Like the agent it stays, and beats, so a wait for a lost line would end in silence.
            Path("said").write_bytes(b"".join([*others, wire.encode({"sent": len(lines)})]))
            run_instead_of_ssh("cat said & exec cat >/dev/null")
            return command(*arguments)

        assert play(lines).code == 0
        return lines, play

    return record


def assert_ends_clearly(play, lines, seeds):
    codes = set()
    for seed in seeds:
        print("seed", seed)
        done = play(with_a_damaged_line(random.Random(seed), lines, *[with_a_wrong_value] * 4))
        said = done.out + done.err
        assert done.code in (0, 2, 3) and len(said.encode()) < 10**5, said[:2000]
        assert not [w for w in ("Traceback", "bug in jaxprof", "not respond", "\x1b") if w in said]
        codes.add(done.code)
    assert 0 in codes and len(codes) > 1


def with_sensors(lines):
    """As a Jetson would have said them."""
    meter = b'"meter":{"source":"VDD_IN","lag_s":0.3}'
    clocks = b'"clocks":[{"governor":"schedutil","khz":921600,"most_khz":1479000}]'
    lines = [re.sub(rb'"meter":(null|\{.*?\})', meter, line) for line in lines]
    lines = [re.sub(rb'"clocks":\[.*?\]', clocks, line) for line in lines]
    power = {"idle_w": 2.0}, {"model_w": 4.0}, {"slice": 0, "watts": 5.0}, {"done": None}
    return [*lines, *map(wire.encode, power)]


@pytest.fixture
def replayed_run(replay, model, monkeypatch):
    # The peaks are kept, so only the first run would ask for them.
    monkeypatch.setattr(device, "peaks_for", lambda *_: None)
    return replay("layers", model, "--device", BOARD.label, "--runs", "2")


def test_damaged_replies_to_a_run(replayed_run):
    lines, play = replayed_run
    assert_ends_clearly(play, lines, range(80))


def test_shapes_that_no_tensor_has_are_refused(replayed_run):
    lines, play = replayed_run
    for shapes in ({"2": [2**21, 2**20]}, {"2": [0, 10**29]}, {"2": [1] * 65}, {"9" * 5000: [1]}):
        wrong = b'"shapes":' + json.dumps(shapes).encode()
        done = play([re.sub(rb'"shapes":\{.*?\}', wrong, line) for line in lines])
        assert done.code == 3 and "invalid reply" in done.err


def test_damaged_replies_to_the_doctor(replay):
    lines, play = replay("doctor", BOARD.label)
    assert_ends_clearly(play, lines, range(40))


def test_a_reply_that_never_ends_is_refused_at_the_limit(run_instead_of_ssh):
    run_instead_of_ssh("printf '@jaxprof {\"done\":'; exec cat /dev/zero")
    with pytest.raises(JaxprofError, match="invalid reply: it is over 16 MiB"):
        agent.Agent(BOARD, Ssh())


def answers_to(*parts):
    said = io.BytesIO()
    worker.serve(io.BufferedReader(io.BytesIO(b"".join(parts))), said)
    return [json.loads(line) for line in said.getvalue().split(wire.MARK)[1:]]


def test_the_agent_acts_on_no_damaged_request(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    content = random.Random(0).randbytes(3000)
    digest = hashlib.sha256(content).hexdigest()
    requests = [
        {"do": "has_runtime", "name": "none"},
        {"do": "make_room", "sizes": {digest: len(content)}, "crcs": {}},
        {"do": "receive", "digest": digest, "size": len(content)},
        {"do": "has_runtime", "name": "none"},
    ]
    parts = [wire.sealed(n, json.dumps(each).encode()) for n, each in enumerate(requests, start=1)]
    parts[3:3] = content, wire.sealed(3)
    right, outcomes = answers_to(*parts), set()
    for seed in range(200):
        shutil.rmtree(tmp_path / ".cache", ignore_errors=True)
        *done, last = answers_to(*with_a_damaged_line(random.Random(seed), parts), wire.sealed(4))
        outcomes.add(last.get("fault"))
        assert done == right[: len(done)] and ("fault" in last or [*done, last] == right), seed
        assert {file.read_bytes() for file in tmp_path.rglob("files/*")} <= {content}, seed
    assert outcomes == {None, "request", "damaged"}


def test_a_request_past_the_limit_is_refused():
    request = json.dumps({"do": "has_runtime", "name": "x" * wire.LONGEST_LINE}).encode()
    assert answers_to(wire.sealed(1, request)) == [
        {"fault": "request", "detail": "it is over 16 MiB"}
    ]


@pytest.fixture
def live(run_instead_of_ssh, monkeypatch):
    monkeypatch.setattr(link, "_PING_S", 0.05)
    run_instead_of_ssh(f"exec {PYTHON}")
    return lambda: closing(agent.Agent(BOARD, Ssh()))


def assert_faults(ask, words):
    with pytest.raises(AgentFault) as caught:
        ask()
    assert words in explain(BOARD, caught.value).cause


@pytest.mark.parametrize("kept", [0, 20], ids=["lost", "cut short"])
def test_a_running_agent_notices_a_request_that_does_not_come(live, monkeypatch, kept):
    sealed = wire.sealed
    monkeypatch.setattr(wire, "sealed", lambda n, text=b"": sealed(n, text)[: kept if text else 99])
    with live() as board:
        assert_faults(partial(board.ask, "condition", replies.Condition), "got an invalid request")


@pytest.mark.parametrize("exists", [True, False], ids=["shrunk", "removed"])
def test_a_file_that_ends_early_is_not_waited_for(live, exists):
    file = Path("model")
    if exists:
        file.write_bytes(b"less")
    with live() as board:
        board.ask("make_room", replies.Room, sizes={}, crcs={})
        ask = partial(board.ask, "receive", object, None, file, digest="0" * 64, size=10**18)
        assert_faults(ask, "corrupted in transfer")


def test_a_running_agents_heartbeat_shows_that_a_reply_was_lost(live, run_instead_of_ssh):
    keep = "import sys\nfor line in sys.stdin: 'clocks' in line or print(line, flush=True)"
    run_instead_of_ssh(f"{PYTHON} | {shlex.join([sys.executable, '-c', keep])}")
    with live() as board:
        assert board.ask("has_runtime", bool, name="none") is False
        time.sleep(1.5)  # A heartbeat that counts right.
        assert board.ask("has_runtime", bool, name="none") is False
        assert_faults(partial(board.ask, "condition", replies.Condition), "a line was lost")


def test_a_damaged_agent_does_not_start(live, monkeypatch):
    whole = agent._boot_line(20)
    for seed in range(15):
        line = with_damaged_bytes(random.Random(seed), whole[:-1]) + b"\n"
        monkeypatch.setattr(agent, "_boot_line", lambda _, line=line: line)
        with pytest.raises(JaxprofError, match="Cannot start Python") as caught, live():
            pass
        assert "Traceback" not in str(caught.value) and len(str(caught.value)) < 400, seed
