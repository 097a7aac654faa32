"""Every command that reads a run works on a job's."""

import json
import time
from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest
from playwright.sync_api import expect
from support.browser import chromium, opened
from support.commands import jaxprof as command
from support.jobs import words
from support.runs import saved
from xprof.convert import raw_to_tool_data

import jaxprof
from jaxprof.results.job import SourceLocation
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save

pytestmark = [pytest.mark.one_python, pytest.mark.xdist_group("job reports")]


def train_step(x):
    with jax.named_scope("product"):
        return (x @ x.T).sum()


def recorded(wait_s, skip=3):
    step = jax.jit(lambda x: train_step(x))

    def load(size):
        time.sleep(wait_s if size == 256 else 0.3)
        return np.ones((size, 256), "float32")

    with jaxprof.record(skip=skip, save=False) as job:
        for number in range(40):
            float(step(load(100 if number == 35 else 256)))
    return job


@pytest.fixture(scope="module")
def job():
    return recorded(0.01)


@pytest.fixture(scope="module")
def slower():
    """It has no per-layer table."""
    return recorded(0.05, skip=100)


@pytest.mark.parametrize("name", ["job", "slower"])
def test_each_format_shows_a_saved_job(name, request):
    run = save(RunStore("traces"), request.getfixturevalue(name))
    assert jaxprof.load() == run
    for options in ([], ["--format=md"], ["--kernels", "--columns=memory", "--top=1"]):
        assert "x: shape 256x256 → 100x256" in words(command("show", *options).out)
    assert "Wall time" in run._repr_html_() and run.id in command("runs").out
    rows = command("show", "--format=csv").rows
    assert {row["program"] for row in rows} == {case.program for case in run.cases}
    events = json.loads(command("show", "--format=chrome").out)["traceEvents"]
    assert {"step 36 (slow)", "recompile <lambda>"} <= {event["name"] for event in events}
    assert command("report").code == 0


def test_one_program_is_shown_without_the_job(job):
    shown = command("show", f"{saved(job, 'job.json')}@program=<lambda>").out
    assert "product" in shown and "Wall time" not in shown


def test_the_gate_fails_on_a_slower_loader_and_names_it(job, slower):
    before, after = saved(job, "before.json"), saved(slower, "after.json")
    done = command("compare", before, after, "--fail-above", "50%")
    assert done.code == 1 and "<locals>.load is slower in B" in words(done.err)
    same = command("compare", before, before, "--fail-above", "10%", "--format=csv")
    assert "product" in {row["layer"] for row in same.rows}
    assert command("compare", after, "--budget", "30ms").code == 1
    assert command("compare", before, before, "--budget", "10s").code == 0


def test_tensorboard_has_the_jobs_steps_compiles_and_phases(job):
    folder = RunStore("traces").folder(save(RunStore("traces"), job).id)
    files, options = [str(folder / "job.xplane.pb")], {"use_saved_result": False}
    data, _ = raw_to_tool_data.xspace_to_tool_data(files, "trace_viewer", options)
    events = [event for event in json.loads(data)["traceEvents"] if event.get("ph") == "X"]
    idle_us = sum(event["dur"] for event in events if event["name"] == "Python, device idle")
    assert idle_us / 1000 == pytest.approx(job.job[0].time_in("Python, device idle"), rel=0.01)
    assert sum(event["name"].startswith("step ") for event in events) == 40


def test_the_report_has_the_timeline_and_leads_to_the_layers(job):
    (part,) = job.job
    hostile = SourceLocation("<b>x.py", 1, "<img src=x>", "</script>")
    lines = [replace(line, place=hostile) for line in part.lines]
    run = saved(replace(job, job=[replace(part, lines=lines)]), "job.json")
    assert command("report", run, "-o", "report.html").code == 0
    with chromium() as browser, opened(browser, Path("report.html")) as page:
        page.locator("#timeline svg").press("End")
        expect(page.locator("#timeline .readout")).to_contain_text("%")
        expect(page.locator("#steps circle[r='4']").first).to_be_visible()
        expect(page.locator("#compiles")).to_contain_text("256x256 → 100x256")
        expect(page.locator("#lines")).to_contain_text("<img src=x>")
        page.locator("#programs button").first.click()
        expect(page.locator("#layers")).to_contain_text("product")
