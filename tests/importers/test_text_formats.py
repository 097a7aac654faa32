"""Other tools' profiles. Small ones are written here; the samples are other people's."""

import csv
import gzip
import io
import os
import random
import threading
from dataclasses import replace
from pathlib import Path

import pytest
from support import published as making
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import named_run, noisy_run, traced_run
from support.samples import sample

import jaxprof
from jaxprof.importers.formats import import_run, import_text
from jaxprof.results.timing import Burst, Timing

# Each has two layers, of 1.5 ms and 2.25 ms.
SMALL = {
    "deeppool": """#config avg(ms) p50 p90 p99
conv2d{"kernel_size":3,"out_channels":4}[2][3,8,8] 1.500 1.500 1.600 1.700
linear{"bias":true,"in_features":256}[2]256 2.250 2.250 2.300 2.400
SUM(avg) 3.750""",
    "boda": """a input 1*3*8*8=768B filts 4*3*3*3=432B out 1*4*8*8=1.02KB
a FWD 13.8KF 2.22KB FWD_AI 6.22F/B MxNxK=64x4x27 --- 1.50ms 9.22MF/s
-- INPUT: RUNTIME=0.00375s --
PROFILE:
time time% cum_time cum_time% func_name
2.25ms 60.0% 2.25ms 60.0% b
1.50ms 40.0% 3.75ms 100.0% a""",
    "onnx": """Running for input size: (2, 3, 8, 8)
Average total time over 10 runs for each input size: 3.8000 ms
Node 'a': 1.5000 ms
Node 'b': 2.2500 ms""",
    "mlmodelscope": """layer_index\tlayer_name\tlayer_type\tlayer_shape\tlayer_duration (us)
1\tb\tFullyConnected\t[2,256]\t2250
0\ta\tConvolution\t[2,3,8,8]\t1500.000""",
    "ck": """Name Direction Min time (ms.): Expected time (ms.): Max time (ms.): Repetitions:
01: b forward 2.25 0 2.5 3
00: a forward 1.5 0 1.9 3""",
    "caffe": """I0101 10:00:00.000001  77 caffe.cpp:366] Average time per layer:
I0101 10:00:00.000002  77 caffe.cpp:369]          a\tforward: 1.5 ms.
I0101 10:00:00.000003  77 caffe.cpp:369]          b\tforward: 2.25 ms.
I0101 10:00:00.000004  77 caffe.cpp:377] Average Forward pass: 3.75 ms.""",
    "benchmark_model": """============================== Run Order ==============================
\t[node type]\t[first]\t[avg ms]\t[%]\t[cdf%]\t[mem KB]\t[times called]\t[Name]
\tConvolution (NHWC, F32) IGEMM\t1.6\t1.500\t40.000%\t40.000%\t0.000\t1\t[a]:0
\tFULLY_CONNECTED\t0.8\t0.750\t60.000%\t100.000%\t0.000\t3\t[b]:1""",
    "trtexec": """[
  { "count" : 5 }
, { "name" : "a", "timeMs" : 7.5, "averageMs" : 1.5, "medianMs" : 1.5, "percentage" : 40 }
, { "name" : "b", "timeMs" : 11.25, "averageMs" : 2.25, "medianMs" : 2.25, "percentage" : 60 }
]""",
    "csv": "case,runtime,layer,kind,flops,alone_ms\n0,xla,a,conv,10,1.5\n0,xla,b,dense,20,2.25",
}
SAMPLES = {  # Rows in each case, the sums of the first and the last case, and the doubts.
    "published/deeppool_vgg16_a100.txt": ([22] * 8, (203.845, 7.522), {"statistics-disordered"}),
    "published/boda_googlenet.txt": ([201, 91], (88.5, 41.6), set()),
    "published/onnx_nodes_tinyyolo.txt": (
        [24] * 6,
        (6.63, 166.57),
        {"total-differs", "cumulative"},
    ),
    "published/mlmodelscope_vgg16.txt": ([38], (1823.09,) * 2, set()),
    "published/ck_squeezenet_jetson_tx1.txt": ([150], (90.3,) * 2, set()),
    "logs/benchmark_model_phone_mobilenet_v1.txt": (
        [31],
        (79.4,) * 2,
        {"percentages-differ", "no-calls"},
    ),
    "logs/benchmark_model_riscv_mobilenet_v1.txt": ([31], (2949.9,) * 2, set()),
    "logs/caffe_time_alexnet.txt": ([34], (128.4,) * 2, set()),
    "logs/trtexec_a100_resnet_fp16.json": ([36], (1.0168,) * 2, set()),
}


def prefixed(prefix):
    return lambda text: "".join(prefix + line for line in text.splitlines(True)).encode()


AS_SAVED = {
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": lambda text: text.encode("utf-16-be"),
    "old Mac": lambda text: text.replace("\n", "\r").encode(),
    "spaces for tabs": lambda text: text.expandtabs().encode(),
    "blank lines": lambda text: text.replace("\n", " \n\n").encode(),
    "text around": lambda text: (
        f"Hi, café!\nThe profile:\n{text}\nAbout 50% is the forward pass of 5 ms".encode(
            "cp1252", "replace"
        )
    ),
    "gzip": lambda text: gzip.compress(text.encode()),
    "colours": lambda text: text.replace("\n", "\x1b[0m\n\x1b[32m").encode(),
    "CI log": prefixed("2026-01-02T03:04:05.1234567Z "),
    "INFO": prefixed("INFO: "),
    "logcat": prefixed("01-02 03:04:05.678  1234  1234 I tflite  : "),
    "trtexec's log": prefixed("[01/02/2026-03:04:05] [I] "),
    "Python's logging": prefixed("2026-01-02 03:04:05,678 INFO bench: "),
    "gh": prefixed("build\tRun it\t2026-01-02T03:04:05.1234567Z "),
    "quoted": prefixed("> "),
}


def imported(content):
    Path("profile.txt").write_bytes(content.encode() if isinstance(content, str) else content)
    return import_run("profile.txt")


def codes(run):
    return {warning.code for case in run.cases for warning in case.warnings}


@pytest.mark.parametrize("format", SMALL)
def test_each_format_gives_its_times_in_the_order_of_execution(format):
    (case,) = imported(SMALL[format]).cases
    assert [case.time_of(row) for row in case.rows] == [1.5, 2.25]
    assert {row.params for row in case.rows} == {None} and case.dtype is None


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_has_its_rows_its_totals_and_its_doubts(name):
    counts, sums, doubts = SAMPLES[name]
    run = import_run(str(sample(name)))
    assert [len(case.rows) for case in run.cases] == counts and codes(run) == doubts
    for case, expected in zip((run.cases[0], run.cases[-1]), sums, strict=True):
        found = sum(row.alone.mean_ms or row.own_ms for row in case.rows)
        assert found == pytest.approx(expected, rel=0.002)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_sample_is_an_ordinary_run(name):
    assert command("import", str(sample(name))).code == 0
    for arguments in (
        ["show", "latest@0", "--depth=1", "--columns=latency,memory,roofline,energy"],
        ["show", "--format=chrome"],
        ["compare", "latest", "latest"],
        ["report"],
    ):
        assert command(*arguments).code == 0
    assert len(list(Path("traces").rglob("*.xplane.pb"))) == len(SAMPLES[name][0])


@pytest.mark.parametrize("name", [*SMALL, *SAMPLES])
def test_a_file_reads_the_same_however_it_was_saved(name):
    text = SMALL.get(name) or sample(name).read_text()
    clean = imported(text).cases
    assert [way for way, save in AS_SAVED.items() if imported(save(text)).cases != clean] == []


ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize(
    ("name", "encoding"),
    [
        *((name, each) for name in ("größe", "卷积", "свёртка", "x→y") for each in ENCODINGS),
        *((name, "cp1252") for name in ("größe", "café", "5€")),
    ],
)
def test_a_name_keeps_its_letters_in_a_short_file_a_coloured_one_and_a_long_one(name, encoding):
    table = f"layer,alone_ms\n{name},1\n"
    for text in (table, f"\x1b[32m{table}\x1b[0m", f"{'Warming up. ' * 20_000}\n{table}"):
        assert [row.layer for row in imported(text.encode(encoding)).rows] == [name]


@pytest.mark.parametrize(
    ("encoding", "stray"),
    [("utf-8", b"\x81\xff"), ("utf-8", b"\xc3"), ("utf-8", b"\b" * 40), ("utf-16", b"\n")],
)
def test_stray_bytes_below_a_table_do_not_spoil_it(encoding, stray):
    run = imported(f"{SMALL['onnx']}\n".encode(encoding) + stray)
    assert [row.layer for row in run.rows] == ["a", "b"]


@pytest.mark.parametrize("format", SMALL)
def test_a_line_that_cannot_be_read_is_reported_with_its_number(format):
    lines = SMALL[format].split("\n")
    at = max(i for i, line in enumerate(lines) if any(x in line for x in ("2.25", "2250", "0.750")))
    lines[at] = lines[at].replace("2.25", "2.2?").replace("2250", "n/a").replace("0.750", "?")
    write("damaged.txt", "A line above\n\n" + "\n".join(lines))
    done = command("import", "damaged.txt")
    assert f"line {at + 3}" in done.err.lower()
    assert done.code == 2 or jaxprof.load().partial


@pytest.mark.parametrize("format", SMALL)
def test_random_damage_gives_a_run_that_renders_or_a_clear_error(format):
    rng, text = random.Random(format), SMALL[format]
    for _ in range(60):
        at, end = sorted(rng.randrange(len(text)) for _ in range(2))
        filler = rng.choice(
            ["", "\n", "0", "9" * 40, "-", '"', "{", ",", "e9", " ", text[at:end] * 2]
        )
        try:
            run = import_text(text[:at] + filler + text[rng.choice([at, at + 1, end]) :], "x")
        except jaxprof.JaxprofError as error:
            assert error.exit_code == 2 and error.fix
        else:
            assert import_text(run.render("json"), "x").cases == run.cases
            first = replace(run, cases=run.cases[:1])
            assert run.render() and run.render("csv")
            assert first.cases[0].runtime is None or jaxprof.compare(first, first).render()


def test_an_unknown_format_lists_the_known_ones():
    for content in (b"Dear diary", b"", bytes(range(256))):
        Path("notes.txt").write_bytes(content)
        done = command("import", "notes.txt")
        assert done.code == 2 and all(word in done.err for word in ("trtexec", "Boda", "xplane"))


def test_bodas_own_figures_come_through():
    shown = command("show", "published:googlenet-boda@0", "--columns=energy").out
    assert "17.8 J a call, at an assumed 200 W; at least 8.12 GFLOP/s per watt" in shown
    assert "Layout changes take 11.1 ms" in shown and "moskewcz" in shown


def test_deeppools_format_survives_a_round_trip():
    lines = sample("published/deeppool_vgg16_a100.txt").read_text().splitlines()
    again = jaxprof.load("published:vgg16-a100").render("deeppool").splitlines()
    assert [x for x in again if "{" in x] == [x for x in lines if "{" in x]


@pytest.mark.parametrize("name", making.SOURCES)
def test_the_published_runs_are_what_their_sources_import_as(name):
    assert jaxprof.load(f"published:{name}") == making.made(name)


def through_a_spreadsheet(text):
    def cell(value):
        is_number = value.replace(".", "", 1).isdecimal()
        return (
            value.replace(".", ",")
            if is_number
            else value.upper()
            if value in ("true", "false")
            else value
        )

    out = io.StringIO()
    csv.writer(out, delimiter=";").writerows(
        map(cell, row) for row in csv.reader(io.StringIO(text))
    )
    return f"sep=;\r\n{out.getvalue()};;;\r\n".encode("utf-8-sig")


def test_a_real_runs_csv_comes_back_also_from_a_spreadsheet():
    write("net.py", NET)
    options = ["--batch=1,2", "--backward", "--runs=5", "--power=9", "--sort=time", "--format=csv"]
    before = command("layers", *NET_ARGS, *options)
    assert imported(through_a_spreadsheet(before.out)).cases == imported(before.out).cases
    after = command("import", "profile.txt", "--sort=time", "--format=csv")
    lost = {
        name
        for a, b in zip(before.rows, after.rows, strict=True)
        for name in a
        if a[name] != b[name]
    }
    needs_peaks = {"compute_share", "bandwidth_share", "roofline_share", "bound", "mfu"}
    needs_peaks.add("mfu_at_least")
    needs_samples = {"difference_low", "difference_high"}
    assert lost <= needs_peaks | needs_samples | {
        "processes",
        "model_memory_bytes",
        "model_temp_bytes",
    }


def test_marks_and_spreads_come_back_from_csv():
    (case,) = noisy_run({"steady": 1.0, "shaky": 1.0}).cases
    shaky = Timing.of([Burst(0, 0, [1.0, 2.0, 3.0, 4.0, 9.0])])
    rows = [case.rows[0], replace(case.rows[1], alone=shaky)]
    run = replace(noisy_run({"a": 1.0}), cases=[replace(case, rows=rows)])

    def lines(profile):
        shown = profile.render(columns="time,spread").splitlines()
        return [x for x in shown if any(word in x for word in ("steady", "shaky", "Whole model"))]

    assert lines(imported(run.render("csv"))) == lines(run) and "ms~" in lines(run)[1]


def test_names_come_back_from_csv_as_they_were():
    names = ["=1+1", "<script>", "a|b", 'say "a;b", c', "[red]", "-1"]
    run = imported(through_a_spreadsheet(named_run(*names).render("csv")))
    assert [row.layer for row in run.rows] == names


def test_a_csv_of_only_the_top_rows_says_so():
    assert codes(imported(traced_run().render("csv", top=2))) == {"rows-missing"}


def test_a_run_from_a_newer_format_says_to_upgrade():
    write("new.json", traced_run().render("json").replace(": 1,", ": 99,", 1))
    for arguments in (["import"], ["report"], ["compare", "new.json"]):
        done = command(*arguments, "new.json")
        assert done.code == 2 and "Upgrade" in done.err


@pytest.mark.parametrize("time", ["2,250", "2 250"])
def test_a_thousands_separator_is_not_taken_for_a_point(time):
    assert codes(imported(SMALL["mlmodelscope"].replace("2250", time))) == {"unread-line"}


@pytest.mark.parametrize("format", ["csv", "trtexec", "deeppool", "onnx"])
def test_two_profiles_in_one_file_are_two_cases(format):
    assert [len(c.rows) for c in imported(f"{SMALL[format]}\n{SMALL[format]}").cases] == [2, 2]


def test_a_csv_of_two_columns_is_a_run_and_its_last_line_is_not_dropped():
    run = imported("layer,alone_ms\na,1\nb,2\nc,oops")
    assert codes(run) == {"unread-line"} and jaxprof.compare(run, run).rows[0].times_ms == [1, 1]


def test_a_csv_has_no_kernels_and_so_is_not_found_to_be_bound_by_launching_them():
    assert "launch overhead" not in imported(traced_run().render("csv", top=1)).render()


def test_a_profile_can_come_through_a_pipe_that_has_a_name():
    os.mkfifo("pipe")
    threading.Thread(target=write, args=("pipe", SMALL["onnx"]), daemon=True).start()
    assert [row.layer for row in import_run("pipe").rows] == ["a", "b"]
