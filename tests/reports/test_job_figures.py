"""A job's figures are said to be of what they were measured on."""

import gzip
from dataclasses import replace
from pathlib import Path

import pytest
from support.runs import timing
from support.samples import ROOT

import jaxprof
from jaxprof.reports.job.compile_origins import origins_sheet
from jaxprof.reports.page.job_data import job_data
from jaxprof.results.job import Compile, CompileOrigins, LineOperations


@pytest.fixture
def job():
    Path("job.json").write_bytes(
        gzip.decompress((ROOT / "tests/data/runs/job.json.gz").read_bytes())
    )
    return jaxprof.load("job.json")


def test_the_median_step_counts_only_the_steps_that_it_is_of(job):
    (part,) = job.job
    steps = replace(part.steps, count=40, timing=timing(1, 2, 3))
    cards = job_data(replace(job, job=[replace(part, steps=steps)]))["cards"]
    assert ("Step", "2.00 ms", "median of 3 of 40") in cards


def test_one_eager_program_does_not_stand_for_all_those_of_its_line(job):
    (part,) = job.job
    origins = CompileOrigins(25, [LineOperations(None, 25)], {}, [])
    step = Compile("step", None, 0, 0, part.wall_ms / 4, origins=origins)
    eager = Compile(None, None, 0, 0, part.wall_ms / 2, origins=origins)
    for count, start in {1: "An eager operation has 25", 12: "step has 25"}.items():
        sheet = origins_sheet(replace(part, compiles=[step, replace(eager, count=count)]))
        assert sheet.lead[0].startswith(start)
