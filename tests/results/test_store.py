import json
from dataclasses import replace
from pathlib import Path

import pytest
from support.runs import small_run

import jaxprof
from jaxprof.results.file_format.json_file import to_json
from jaxprof.results.store import RunStore


def save(run):
    store = RunStore("traces")
    run = replace(run, id=store.new_id())
    store.save(run)
    return run


def test_a_run_is_found_in_every_way():
    first, second = save(small_run()), save(replace(small_run(), model="later"))
    folder = Path("traces/plugins/profile", first.id)
    assert [file.name for file in folder.iterdir()] == ["profile.json"]
    assert jaxprof.load() == jaxprof.load("latest") == second
    assert (
        jaxprof.load(first.id)
        == jaxprof.load(folder)
        == jaxprof.load(folder / "profile.json")
        == first
    )


def test_the_start_of_an_id_must_be_unambiguous():
    run = save(small_run())
    assert jaxprof.load(run.id[:6]) == run
    save(small_run())
    with pytest.raises(jaxprof.JaxprofError, match="2 runs start with"):
        jaxprof.load(run.id[:2])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_shells_save_it(encoding):
    Path("run.json").write_text(to_json(small_run()), encoding, newline="\r\n")
    assert jaxprof.load("run.json") == small_run()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda run: run.update(format_version=2), "Upgrade jaxprof"),
        (lambda run: run.pop("format_version"), "not a jaxprof run"),
        (lambda run: run.pop("cases"), "damaged"),
        (lambda run: run["cases"][0]["rows"][0].update(params="9"), r"rows\[0\].params"),
        (lambda run: run["cases"][0]["whole_model"].update(median_ms=float("nan")), "median_ms"),
        (lambda run: run["cases"][0].update(rows=[None]), r"rows\[0\]"),
    ],
)
def test_a_damaged_run_says_where(change, message):
    document = json.loads(to_json(small_run()))
    change(document)
    Path("run.json").write_text(json.dumps(document))
    with pytest.raises(jaxprof.JaxprofError, match=message):
        jaxprof.load("run.json")


def test_a_failed_save_leaves_the_last_one_whole(monkeypatch):
    run = save(small_run())

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("os.fsync", full_disk)
    with pytest.raises(jaxprof.JaxprofError, match="No space left"):
        RunStore("traces").save(replace(run, model="newer"))
    assert jaxprof.load() == run
