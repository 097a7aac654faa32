"""`jaxprof runs` reads only an outline of each run, and lists what the whole run would."""

import gzip
from dataclasses import replace

from support.commands import jaxprof
from support.runs import small_run, steady
from support.samples import ROOT, sample

from jaxprof.importers.formats import import_run
from jaxprof.results.file_format.json_file import to_json
from jaxprof.results.store import RUN_FILE, RunStore


def put(name, content):
    (folder := RunStore("traces").folder(name)).mkdir(parents=True, exist_ok=True)
    (folder / RUN_FILE).write_bytes(content)


def test_an_outline_lists_as_the_whole_run_does(monkeypatch):
    files = [*ROOT.glob("tests/data/runs/*.json.gz"), *ROOT.glob("tests/data/*t.json.gz")]
    for file in files:
        put(file.name, gzip.decompress(file.read_bytes()))
    put("tpus", to_json(import_run(str(sample("sharded/tpu_v6e_4chips.xplane.pb")))).encode())
    (case,) = small_run().cases
    cases = [replace(case, sweep={"token": "hunter2hunter2"}), replace(case, out_of_memory="full")]
    put("secret", to_json(replace(small_run(), model="/home/ann/net.py", cases=cases)).encode())
    job = RunStore("traces").read("job.json.gz")
    for process in (0, 1):
        part = replace(job, id="parts", job=[replace(job.job[0], process=process, processes=3)])
        RunStore("traces").save_part(part, process)

    def listed():
        return [jaxprof("runs", f"--format={format}").out for format in ("table", "json")]

    outlines = listed()
    assert "token=***" in outlines[0] and "/home/ann" not in "".join(outlines)
    assert all(len(RunStore("traces").read_outline(x.name).cases[0].rows) == 1 for x in files)
    monkeypatch.setattr(RunStore, "read_outline", RunStore.read)
    assert outlines == listed()


def test_a_run_is_listed_as_it_is_now():
    for time_ms, encoding in ((8, "utf-8"), (9, "utf-8"), (7, "utf-16")):
        cases = [replace(small_run().cases[0], whole_model=steady(time_ms))]
        put("a", to_json(replace(small_run(), cases=cases)).encode(encoding))
        assert float(jaxprof("runs", "--format=csv").rows[0]["model_ms"]) == time_ms
    text = to_json(small_run())
    for damaged, said in (
        (text[:-500], "not valid JSON"),
        (text.replace('"batch": 2', '"batch": -2'), "damaged"),
        (text.replace('"format_version": 1', '"format_version": 9'), "format version 9"),
    ):
        put("a", damaged.encode())
        result = jaxprof("runs", "--format=csv")
        assert said in result.err and result.rows == []


def test_a_date_that_has_no_local_time_does_not_stop_the_list():
    put("a", to_json(replace(small_run(), created="0001-01-01T00:00:00+23:00")).encode())
    result = jaxprof("runs")
    assert result.code == 0 and small_run().model in result.out
