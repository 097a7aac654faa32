"""Files past a stated limit, and traces that are too long to decode at once."""

import gzip
import os
import subprocess
import sys
import threading
import tracemalloc
from pathlib import Path

import pytest
from support.commands import COMMAND, jaxprof
from support.samples import ROOT, sample
from support.xplanes import NvidiaTrace

from jaxprof.importers import formats, xplane, xplane_reader
from jaxprof.importers.xplane_reader import XplaneReader
from jaxprof.protos import XSpace
from jaxprof.results import profile

H100 = gzip.decompress((ROOT / "tests" / "data" / "h100.xplane.pb.gz").read_bytes())
TEXT = b"Warming up\n" * 1000


def sparse(name, start, size):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_bytes(start)
    os.truncate(name, size)


@pytest.mark.parametrize(
    ("command", "name", "start", "most", "cause"),
    [
        ("import", "job.xplane.pb", H100, 2**31, "over 2 GB"),
        ("import", "renamed.bin", H100, 2**31, "over 2 GB"),
        ("import", "log.txt", TEXT, 2**27, "over 128 MiB"),
        ("show", "run.json", b"{", 2**29, "over 512 MiB"),
        ("summary", "model.tflite", b"\0\0\0\0TFL3", 2**31, "over 2 GB"),
    ],
    ids=["xplane", "renamed xplane", "text", "json", "tflite"],
)
def test_a_file_past_its_limit_is_refused_unread(command, name, start, most, cause):
    sparse(name, start, most + 1)
    jaxprof(command, name)  # so that its imports are not counted
    tracemalloc.start()
    done = jaxprof(command, name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert done.code == 2 and cause in done.err and peak < 2**24


OWN_CSV = ("layer;alone_ms;note\n", f"a;1,5;{'x' * 100}\n")
OPS_CSV = ("== Run Order ==\nnode type,first,avg_ms\n", f"ADD,1,1,1%,1%,0,1,{'x' * 100}\n")


@pytest.mark.parametrize(
    ("header", "row", "name", "encoding"),
    [(*OWN_CSV, "a.csv", "utf-8"), (*OWN_CSV, "a.gz", "utf-16"), (*OPS_CSV, "a.csv", "utf-8")],
    ids=["ours", "gzipped", "benchmark_model"],
)
def test_a_csv_with_too_many_rows_is_refused_without_being_held(header, row, name, encoding):
    content = (header + row * (formats.MOST_ROWS + 1)).encode(encoding)
    Path(name).write_bytes(gzip.compress(content, 1) if name.endswith("gz") else content)
    formats.decode_text(content[:8000])  # so that the decoder's tables are not counted
    tracemalloc.start()
    done = jaxprof("import", name)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert done.code == 2 and "over 200,000 rows" in done.err and peak < len(content) / 2


def test_only_rows_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(formats, "MOST_ROWS", 3)
    header = "layer,alone_ms,note\n"
    text = f'My, title\n{header}a,1,"two, or\nmore, lines"\n,,\n\nb,1,\n{header}c,1,\n'
    Path("a.csv").write_text(text)
    assert len(formats.import_run("a.csv").rows) == 3
    Path("a.csv").write_text(text + "d,1,")
    monkeypatch.setattr(formats, "READERS", {})
    assert "over 3 rows" in jaxprof("import", "a.csv").err


@pytest.mark.parametrize(
    "name",
    [
        *("published/deeppool_vgg16_a100.txt", "published/boda_googlenet.txt"),
        *("published/onnx_nodes_tinyyolo.txt", "published/mlmodelscope_vgg16.txt"),
        *("published/ck_squeezenet_jetson_tx1.txt", "logs/caffe_time_alexnet.txt"),
        *("logs/benchmark_model_phone_mobilenet_v1.txt", "logs/trtexec_a100_resnet_fp16.json"),
        *("../faults/trtexec_dump_profile.txt", "../faults/benchmark_model_csv.csv"),
    ],
)
def test_each_formats_rows_are_counted_before_they_are_parsed(monkeypatch, name):
    file = str(sample(name))
    rows = sum(len(case.rows) for case in formats.import_run(file).cases)
    monkeypatch.setattr(formats, "READERS", {})
    monkeypatch.setattr(formats, "MOST_ROWS", rows - 1)
    assert "which is the limit" in jaxprof("import", file).err
    monkeypatch.setattr(formats, "MOST_ROWS", rows + 2)  # benchmark_model lists its set-up too.
    assert "which is the limit" not in jaxprof("import", file).err


def test_one_host_past_the_limit_is_refused_before_another_is_read():
    sparse("log/a.xplane.pb", b"\ndamaged", 8)
    sparse("log/b.xplane.pb", H100, 2**31 + 1)
    assert "b.xplane.pb is over 2 GB" in jaxprof("import", "log").err


def test_too_many_ops_are_refused_before_the_file_is_parsed(monkeypatch):
    monkeypatch.setattr(profile, "MOST_LAYERS", 15)
    monkeypatch.delattr("jaxprof.backends.tflite.flatbuffer.model_file.parse")
    done = jaxprof("summary", str(sample("tflite/mlperf_resnet8_f32.tflite")))
    assert done.code == 2 and "has 16 layers, and the limit is 15" in done.err


@pytest.mark.parametrize(
    ("module", "limit", "content"),
    [
        (xplane, "_MOST_BYTES", H100),
        (formats, "MOST_TEXT_BYTES", TEXT + b"layer,alone_ms\na,1"),
    ],
    ids=["xplane", "text"],
)
def test_a_gzipped_file_is_held_to_the_limit_by_its_unpacked_size(
    monkeypatch, module, limit, content
):
    Path("packed.gz").write_bytes(gzip.compress(content))
    monkeypatch.setattr(module, limit, len(content))
    assert jaxprof("import", "packed.gz").code == 0
    monkeypatch.setattr(module, limit, len(content) - 1)
    done = jaxprof("import", "packed.gz")
    assert done.code == 2 and "packed.gz is over" in done.err


def test_a_trace_can_come_through_a_pipe_that_has_a_name():
    os.mkfifo("pipe.pb")
    threading.Thread(target=Path("pipe.pb").write_bytes, args=(H100,), daemon=True).start()
    assert "conv1" in jaxprof("import", "pipe.pb").out


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces ulimit -v")
def test_running_out_of_memory_is_a_clear_error():
    sparse("job.xplane.pb", H100, 2**31)
    capped = ["sh", "-c", 'ulimit -v 1000000; exec "$@"', "sh", *COMMAND]
    done = subprocess.run([*capped, "import", "job.xplane.pb"], capture_output=True, text=True)
    assert done.returncode == 3 and "Traceback" not in done.stderr
    assert "not enough memory to import job.xplane.pb" in done.stderr


@pytest.mark.parametrize("batch_bytes", [1, 300, 2**16])
def test_events_read_in_batches_are_those_that_protobuf_reads_at_once(monkeypatch, batch_bytes):
    monkeypatch.setattr(xplane_reader, "_BATCH_BYTES", batch_bytes)
    long_event = NvidiaTrace("jit_f")
    long_event.kernel("x" * 200, 1)
    content = H100 + long_event.space.SerializeToString()
    Path("job.pb").write_bytes(content)
    whole = XSpace.FromString(content)
    with Path("job.pb").open("rb") as stream:
        reader = XplaneReader(stream)
        for plane, expected in zip(reader.space.planes, whole.planes, strict=True):
            for line, expected_line in zip(plane.lines, expected.lines, strict=True):
                assert not line.events
                line.events.extend(reader.events_of(line))
                line.id = expected_line.id
    assert reader.space == whole
