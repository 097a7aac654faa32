"""Runs that another release saved."""

import json
from dataclasses import replace

from support.runs import small_run, traced_run

from jaxprof.results.file_format.json_file import from_json, to_json
from jaxprof.results.profile import Kernel


def test_a_warning_whose_code_this_release_does_not_know_is_kept_and_shown():
    document = json.loads(to_json(small_run()))
    document["cases"][0]["warnings"] = [{"code": "new-code", "message": "Odd.", "advice": "Look."}]
    run = from_json(json.dumps(document), "run.json")
    assert [warning.code for warning in run.cases[0].warnings] == ["new-code"]
    assert "Odd. Look." in run.render("html")


def test_a_row_from_before_kernels_were_shared_is_named_in_one_note():
    run = traced_run()
    run.cases[0].rows[0] = replace(
        run.rows[0], kernels=[Kernel("all", "convolution", 1.0, own_work=0.12)]
    )
    opened = from_json(to_json(run), "run.json")
    assert "The time of stem includes the matmuls or convolutions" in opened.render()
    assert opened.rows == run.rows
    assert from_json(to_json(opened), "run.json") == opened


def test_a_run_of_this_release_is_left_as_it_is():
    assert from_json(to_json(traced_run()), "run.json") == traced_run()
