import re

import pytest
from rich.cells import cell_len
from support.runs import named_run, row, run_of, small_run, timing

from jaxprof.analysis.views import View
from jaxprof.reports import units
from jaxprof.reports.render import render_profile
from jaxprof.reports.terminal.layout import Screen

LONG = "encoder/layer/11/attention/self/query_projection_with_a_long_name"


def table(run, width=None, view=None, **screen):
    return render_profile(run, "table", view or View(), Screen(width, **screen))


def test_the_whole_table():
    assert table(small_run(), 72, View("time", top=2), unicode=False).splitlines() == [
        "net | 400 parameters",
        "cpu (Test CPU) | float32 | batch 2",
        "jax 0.10.2",
        "",
        "# Layer        Output      Params FLOPs   Alone Spread Share  Cum.",
        "------------------------------------------------------------------------",
        "2 fire2/expand 1x55x55x128    100 2.00k 4.00 ms     0% 40.0% 40.0% #####",
        "3 head         1x55x55x128    100 2.00k 3.00 ms     0% 30.0% 70.0% ####",
        "------------------------------------------------------------------------",
        "Sum of 4 layers  10.0 ms alone, 1.25 times the whole model",
        "Whole model      8.00 ms, spread 0%, 5 samples",
        "Slowest calls    longest 8.00 ms; p99 needs 100 samples",
        "Throughput       250 examples/s",
        "",
        "Showing 2 of 4 rows.",
        "Not shown at this width: Kind, Input. --format csv has every column.",
    ]


@pytest.mark.parametrize("width", [60, 80, 100, 120, 200])
@pytest.mark.parametrize("view", [View(), View("time"), View(depth=1)])
def test_lines_fit_and_keep_the_times(width, view):
    text = table(named_run(LONG, "fire2/relu_squeeze1x1", "層/畳み込み"), width, view)
    assert max(map(cell_len, text.splitlines())) <= width
    assert text.count("1.00 ms") == 3 and text.count("█\n") == 3


@pytest.mark.parametrize("width", [50, 80])
def test_a_long_name_wraps_and_loses_nothing(width):
    lines = table(named_run(LONG), width).splitlines()
    first, last = (index for index, line in enumerate(lines) if line.startswith("─"))
    body = lines[first + 1 : last]
    assert len(body) > 1
    assert body[0].split()[1] + "".join(line.strip() for line in body[1:]) == LONG


def test_hidden_columns_are_named():
    run = named_run("fire2/relu_squeeze1x1")
    assert "Not shown at this width: Kind, Input." in table(run, 80)
    assert "Not shown" not in table(run, 200) + table(run)


def test_a_noisy_time_is_marked_and_shows_fewer_digits():
    text = table(run_of([row(0, "a", timing(1, 1.1, 1.234, 1.4, 1.5))]))
    assert re.search(r"1\.2 ms~ +24%", text) and "~ Uncertain" in text


def test_names_cannot_control_the_terminal():
    text = table(named_run("[red]a\x1b[2J\nb"))
    assert r"[red]a\x1b[2J\nb" in text and "\x1b" not in text


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (units.duration(0.00512), "5.12 µs"),
        (units.duration(0.9997), "1.00 ms"),
        (units.duration(12345), "12.3 s"),
        (units.duration(None), "?"),
        (units.count(999_700), "1.00M"),
        (units.count(0), "0"),
        (units.count(None), "?"),
    ],
)
def test_units(text, expected):
    assert text == expected
