"""Real traces of several devices: TPUs, MaxText on H100s, and a job of two processes."""

import io
import json
import lzma
import random
import re
import sys
import zipfile
from dataclasses import replace
from pathlib import Path

import pyarrow
import pytest
from pyarrow import parquet
from support.commands import jaxprof, write
from support.jobs import DISTRIBUTED, in_two_processes
from support.samples import sample

from jaxprof import compare, load
from jaxprof.analysis.shown_cases import with_device_means
from jaxprof.importers import archive
from jaxprof.importers.formats import import_run
from jaxprof.importers.nsys_jax import RANGES

MAXTEXT, CSV = "sharded/maxtext_fsdp4_h100.nsys-jax.zip", "--format=csv"
pytestmark = [pytest.mark.one_python, pytest.mark.xdist_group("several")]


def summed(rows):
    return sum(ms for row in rows for burst in row.in_model.bursts for ms in burst.samples_ms)


def test_a_tpus_trace_has_the_totals_of_its_lines_and_the_chips_peaks():
    result = jaxprof("import", str(sample("sharded/tpu_v6e_4chips.xplane.pb")))
    assert result.err == "" and result.out.count("4 x tpu (TPU v6 Lite)") == 1
    first = [case for case in load().cases if case.device == "tpu:0"]
    rows = [row for case in first for row in case.rows]
    assert summed(row for row in rows if row.layer != "(idle)") == pytest.approx(
        78_784.93, abs=0.01
    )
    assert summed(rows) == pytest.approx(78_809.57, abs=0.01)
    assert {case.program: case.tracing.calls for case in first} == {
        "f": 100,
        "_psum": 3,
        "broadcast_in_dim": 1,
    }
    assert "Every device holds" not in result.out  # Its weights are in the host's memory.
    shown = jaxprof("show", "latest@program=_psum", "--kernels").out
    assert "all-reduce over 2 devices, 5.37 GB, bus 44.1 GB/s" in shown
    shown = jaxprof("show", "--columns=roofline").out
    assert "918,000 GFLOP/s in bfloat16, 1,638 GB/s, as the trace states" in shown
    assert "memory" in next(line for line in shown.splitlines() if " add " in line)


@pytest.fixture(scope="module")
def maxtext():
    return import_run(str(sample(MAXTEXT)))


def test_maxtexts_collectives_land_on_its_layers_with_their_exposed_part(maxtext):
    own = [case for case in maxtext.cases if case.program == "train_step"]
    assert [(case.device, case.tracing.calls) for case in own] == [
        (f"gpu:{n}", 5) for n in range(4)
    ]
    steps = [
        sum(times)
        for case in own
        for times in zip(
            *(row.in_model.bursts[0].samples_ms for row in case.rows if row.in_model.bursts),
            strict=True,
        )
    ]
    assert sorted(steps)[9:11] == pytest.approx([125.40] * 2, abs=0.005)
    case = with_device_means(maxtext).cases[0]
    assert case.in_model_ms == pytest.approx(125.40, abs=0.05) and not case.warnings
    rows = {row.label.removeprefix("Transformer/decoder/"): row for row in case.rows}
    assert not any(row.comm_ms for row in case.rows if not row.is_layer)
    # Eight blocks gather each bfloat16 weight in both passes, and then scatter its gradient.
    for name, size in (("mlp/wi_0", 2560 * 8192), ("self_attention/query", 2560 * 1024)):
        forward, backward = rows[f"layers/{name}"], rows[f"layers/{name} (backward)"]
        assert (forward.comm_bytes, backward.comm_bytes) == (8 * 2 * size, 2 * 8 * 2 * size)
        assert 0 < forward.comm_exposed_ms < forward.comm_ms / 2 and forward.comm_estimated
    assert max(len(row.layer) for row in case.rows) < 80


def test_one_table_is_shown_and_the_csv_keeps_a_case_for_each_device(maxtext):
    shown = str(maxtext)
    assert shown.count("Sum of all rows") == 1 and "4 x gpu" in shown
    write("run.csv", maxtext.render("csv"))
    rows = jaxprof("import", "run.csv", CSV).rows
    steps = {(row["case"], row["device"]) for row in rows if row["program"] == "train_step"}
    assert steps == {(str(n), f"gpu:{n}") for n in range(4)}
    (line,) = (line for line in shown.splitlines() if line.startswith("Communication  "))
    assert line in jaxprof("show").out


def test_an_import_that_an_earlier_release_saved_is_compared_device_by_device(maxtext):
    own = [case for case in maxtext.cases if case.program == "train_step"]
    earlier = [replace(case, program=None, devices=None, mesh=None) for case in own]
    comparison = compare(replace(maxtext, cases=earlier), maxtext, fail_above="1%")
    assert len(comparison.tables) == 4 and not comparison.failures
    (table,) = compare(maxtext, maxtext).tables
    assert [side.case.devices for side in table.sides] == [4, 4]


def test_each_device_has_a_track_and_its_collectives_another(maxtext):
    events = json.loads(maxtext.render("chrome"))["traceEvents"]
    events = [event for event in events if event["pid"] == 1]
    names = {e["tid"]: e["args"]["name"] for e in events if e["name"] == "thread_name"}
    for gpu in range(4):
        for track, has_them in (("compute", False), ("collectives", True)):
            own = (e for e in events if names.get(e.get("tid")) == f"gpu:{gpu}: {track}")
            kernels = {
                e["name"].startswith(("all-", "reduce-s")) for e in own if e.get("cat") == "kernel"
            }
            assert kernels == {has_them}


def members():
    """The sample, with only its small programs."""
    with zipfile.ZipFile(sample(MAXTEXT)) as packed:
        found = {name: packed.read(name) for name in packed.namelist() if "0016" not in name}
    rows = parquet.read_table(io.BytesIO(found[RANGES])).to_pylist()
    calls = {row["RangeId"] for row in rows if "program_id=12#" in (row["Name"] or "")}
    rows = [row for row in rows if not calls.isdisjoint([row["RangeId"], row["ParentId"]])]
    return {name: x for name, x in found.items() if "0012" in name}, rows


def as_parquet(rows):
    content = io.BytesIO()
    parquet.write_table(pyarrow.Table.from_pylist(rows), content)
    return content.getvalue()


def zipped(files, name="job.zip"):
    with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as packed:
        for member, content in files.items():
            packed.writestr(member, content)
    return name


def test_an_archive_may_be_renamed_unpacked_nested_combined_or_from_a_newer_nsight():
    dump, rows = members()
    files = dump | {RANGES: as_parquet(rows)}

    def times(path):
        cases = import_run(path).cases
        return [(case.device, case.program, case.in_model_ms) for case in cases]

    expected = times(zipped(files))
    assert len(expected) == 4 and expected[0][1] == "raw_generate_synthetic_data"
    assert times(zipped(files, "job é.nsys-jax")) == expected
    assert times(zipped({f"job/{name}": x for name, x in files.items()})) == expected
    zipfile.ZipFile(zipped(files)).extractall("folder")
    assert times("folder") == expected
    newer = [
        {
            **{"Text": row["Name"].removeprefix("TSL:"), "Start": row["Projected Start"]},
            "End": row["Projected Start"] + row["Projected Duration"],
            **{"Range ID": row["RangeId"], "Parent ID": row["ParentId"]},
            **{"PID": row["PID"], "TID": row["TID"]},
        }
        for row in rows
    ]
    assert times(zipped(dump | {RANGES: as_parquet(newer)})) == expected
    threads = sorted({(row["PID"], row["TID"]) for row in rows}, reverse=True)
    combined = {f"{name}/0": x for name, x in dump.items()}
    for number, (process, thread) in enumerate(threads):
        launcher = {"Name": f"XlaLauncher:#global={number},local=0#", "PID": process, "TID": thread}
        combined[f"thread-metadata.parquet/{number}"] = as_parquet([launcher])
        combined[f"{RANGES}/{number}"] = as_parquet([x for x in rows if x["TID"] == thread])
    assert [ms for *_, ms in times(zipped(combined))] == [ms for *_, ms in expected[::-1]]


def refused(path):
    result = jaxprof("import", path)
    assert (result.code, result.out) == (2, "") and not Path("traces").exists()
    return result.err


@pytest.fixture(scope="module")
def train_steps():
    """The HLO of MaxText's step, and for each GPU the first thunks of each of its calls."""
    with zipfile.ZipFile(sample(MAXTEXT)) as packed:
        dump = {x: packed.read(x) for x in packed.namelist() if "0016" in x and "after_opt" in x}
        rows = parquet.read_table(io.BytesIO(packed.read(RANGES))).to_pylist()
    by_gpu = {}
    for call in (row for row in rows if re.search("XlaModule.*id=16#", row["Name"] or "")):
        thunks = [row for row in rows if row["ParentId"] == call["RangeId"]]
        by_gpu.setdefault(call["TID"], []).extend([call, *thunks[:3], *thunks[-3:]])
    return dump, list(by_gpu.values())


def process_archive(name, dump, rows, gpu=None, pace=1.0):
    """One GPU's ranges, as a process in a container of its own, whose clock starts with it."""
    origin = rows[0]["Projected Start"]
    rows = [
        row
        | {"PID": 1, "TID": 1, "Projected Start": round((row["Projected Start"] - origin) * pace)}
        for row in rows
    ]
    files = dump | {RANGES: as_parquet(rows)}
    if gpu is not None:
        thread = {"Name": f"XlaLauncher:#global={gpu},local=0,process={gpu},slice=0#"}
        files["thread-metadata.parquet"] = as_parquet([thread | {"PID": 1, "TID": 2}])
    return zipped(files, name)


def test_the_archives_of_one_job_or_their_folder_give_one_table(train_steps):
    dump, gpus = train_steps
    Path("job").mkdir()
    # Only the first process compiled the step, and the files' names are not in their order.
    files = [
        process_archive(f"job/{9 - gpu}.zip", {} if gpu else dump, gpus[gpu], gpu) for gpu in (0, 1)
    ]
    write("job/slurm.out", "done")
    result = jaxprof("import", *files)
    assert result.out.count("Sum of all rows") == 1 and "2 archives" in result.out
    cases = load().cases
    assert [(x.location, x.device) for x in cases] == [(f"process {n}", f"gpu:{n}") for n in (0, 1)]
    assert cases[0].in_model_ms == import_run(files[0]).cases[0].in_model_ms
    assert "unconfirmed-job" not in {x.code for x in cases[0].warnings}
    assert [x.in_model_ms for x in import_run("job").cases] == [x.in_model_ms for x in cases]
    zipped({"train.py": b""}, "job/code.zip")
    zipped({"weights.npy": b""}, "job/checkpoint.npz")
    Path("job/node1").mkdir()
    files[1] = str(Path(files[1]).rename("job/node1/rank.zip"))
    assert [x.in_model_ms for x in import_run("job").cases] == [x.in_model_ms for x in cases]
    write("job/node1/cut.zip", "PK")
    assert "Cannot read the archive job/node1/cut.zip" in jaxprof("import", "job").err
    Path("job/t.xplane.pb").symlink_to(sample("sharded/tpu_v6e_4chips.xplane.pb"))
    assert "archives of nsys-jax are left out: job/9.zip" in import_run("job").cases[0].notes[-1]
    fewer = process_archive("fewer.zip", dump, gpus[1][:14], 1)
    assert "could not be confirmed" in jaxprof("import", files[0], fewer).err


def test_archives_of_different_jobs_or_one_given_twice_are_refused(train_steps):
    dump, gpus = train_steps
    first = process_archive("first.zip", dump, gpus[0], 0)

    def beside_first(*others):
        result = jaxprof("import", first, *others)
        assert (result.code, result.out) == (2, "")
        return result.err

    assert "the same profile" in beside_first(first)
    assert "the same profile" in beside_first(process_archive("copy.zip", dump, gpus[0]))
    assert "both have the job's gpu:0" in beside_first(process_archive("b.zip", dump, gpus[1], 0))
    slower = process_archive("b.zip", dump, gpus[1], 1, pace=3)
    assert "did not run at the same times" in beside_first(slower)
    small_dump, small = members()
    other = zipped(small_dump | {RANGES: as_parquet(small)})
    assert "they ran jit_train_step and jit_raw_generate" in beside_first(other)
    whole = zipped(dump | {RANGES: as_parquet([row for own in gpus for row in own])})
    assert "runs on 4 GPUs, and the archives have 5" in beside_first(whole)
    write("notes.txt", "layer,alone_ms\na,1")
    assert "one at a time" in beside_first("notes.txt")


def test_a_bad_archive_is_refused_with_its_cause(monkeypatch):
    dump, rows = members()
    files, (hlo,) = dump | {RANGES: as_parquet(rows)}, (x for x in dump if "after_opt" in x)
    assert "No such file" in refused("missing.zip")
    assert "not an archive of nsys-jax" in refused(zipped({"../notes.txt": b""}))
    Path("cut.zip").write_bytes(Path(zipped(files)).read_bytes()[:-40])
    assert "truncated or damaged" in refused("cut.zip")
    assert "no table" in refused(zipped(files | {RANGES: b"text"}))
    assert "lacks the columns" in refused(zipped(files | {RANGES: as_parquet([{"Name": "x"}])}))
    assert "none of XLA's" in refused(zipped({RANGES: as_parquet([rows[0] | {"Name": "mine"}])}))
    assert "cut short" in refused(zipped(files | {hlo: files[hlo][:-30]}))
    monkeypatch.setattr(archive, "MOST_BYTES", 2**20)
    for bomb in ({hlo: lzma.compress(bytes(2**21))}, {RANGES: as_parquet(rows[:1] * 10**4)}):
        assert "unpacks to over 1 MiB" in refused(zipped(files | bomb))
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    assert 'pip install "jaxprof[nsys]"' in refused(zipped(files))


def test_random_damage_to_an_archive_or_a_tpus_trace_never_gives_a_traceback():
    (dump, rows), chance = members(), random.Random(0)

    def damaged(content):
        content = bytearray(content)
        for _ in range(chance.choice([1, 4, 16])):
            content[chance.randrange(len(content))] = chance.randrange(256)
        return bytes(content)

    tpu = sample("sharded/tpu_v6e_4chips.xplane.pb").read_bytes()
    for turn in range(40):
        Path("tpu.xplane.pb").write_bytes(damaged(tpu))
        path = zipped(dump | {RANGES: damaged(as_parquet(rows))}) if turn % 8 else "tpu.xplane.pb"
        result = jaxprof("import", path, "--kernels")
        assert result.code in (0, 2), result.err
        assert result.code or jaxprof("show").code == 0


JOB = (
    DISTRIBUTED
    + """
with jax.profiler.trace(f"log{rank}"):
    for _ in range(10):
        time.sleep(0.15 * rank)  # as a slow loader would
        params = jax.block_until_ready(train_step(params, x))
"""
)


def test_both_hosts_of_a_real_job_are_one_table_which_names_the_slow_one():
    in_two_processes(JOB, sys.executable)
    Path("both").mkdir()
    for rank in "01":
        next(Path(f"log{rank}").rglob("*.xplane.pb")).rename(f"both/host{rank}.xplane.pb")
    result = jaxprof("import", "both")
    assert [(x.location, x.devices) for x in load().cases] == [("host0", 2), ("host1", 2)]
    assert result.out.count("Sum of all rows") == 1 and re.search(r"host1 cpu\S* lags", result.out)
    (case,) = with_device_means(load()).cases
    sent = {row.label: row.comm_bytes for row in case.rows if row.comm_bytes}
    assert sent == {"hidden (backward)": 4 * 33 * 64, "head (backward)": 4 * 65 * 8}
    assert sum(row.comm_wait_ms for row in case.rows) > sum(row.comm_ms for row in case.rows) / 2
    assert "1 of at least 2 devices" in jaxprof("import", "both/host0.xplane.pb").out
