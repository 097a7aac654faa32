"""The HTML report, in a real browser."""

import csv
import gzip
import io
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import expect
from pypdf import PdfReader
from support.browser import opened
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import (
    named_run,
    noisy_run,
    row,
    run_of,
    saved,
    small_run,
    steady,
    timing,
    traced_run,
)
from support.sustained import heating, log_of

from jaxprof.results import published
from jaxprof.results.profile import Row, Tracing
from jaxprof.results.resources import Bandwidth, Peaks
from jaxprof.results.sustained import Aftermath, SlowerLayer
from jaxprof.results.timing import Burst, Timing

pytestmark = [pytest.mark.one_python, pytest.mark.xdist_group("browser")]

PHONE = {"width": 360, "height": 700}


@pytest.fixture
def report(browser):
    def of(*runs, **options):
        names = [r if isinstance(r, str) else saved(r, f"{i}.json") for i, r in enumerate(runs)]
        assert command("report", *names, "-o", "report.html").code == 0
        return opened(browser, Path("report.html"), **options)

    return of


def names(page):
    return page.locator("#layers td.name").all_inner_texts()


def sections(page):
    return page.eval_on_selector_all("section", "all => all.map((each) => each.id)")


def test_search_sort_fold_and_download(report):
    with report(small_run()) as page:
        page.get_by_role("button", name="Time", exact=True).click()
        assert names(page) == ["fire2/expand", "head", "fire2/squeeze", "stem"]
        page.get_by_label("Search layers").fill("FIRE")
        assert names(page) == ["fire2/expand", "fire2/squeeze"]
        expect(page.get_by_role("status")).to_have_text("2 of 4 rows: 6.00 ms, 60.0%")
        page.get_by_label("Search layers").fill("")
        page.get_by_role("button", name="Fold by module").click()
        assert names(page) == ["fire2", "head", "stem"]
        assert "6.00 ms" in page.locator("#layers tr.module").inner_text()
        page.locator("#layers [aria-expanded]").click()
        assert names(page) == ["fire2", "expand", "squeeze", "head", "stem"]
        with page.expect_download() as download:
            page.get_by_role("button", name="Download the whole run").click()
        assert download.value.path().read_text() == small_run().render("csv")


def test_layers_and_modules_sort_by_the_memory_peak_and_caches_have_their_bars(report):
    sizes = {"stem": 5000, "block/a": 3000, "block/b": 4000}
    rows = [
        row(at, name, steady(1), at_peak_bytes=size, at_peak={"caches": size})
        for at, (name, size) in enumerate(sizes.items())
    ]
    with report(run_of(rows)) as page:
        page.get_by_role("button", name="At peak").click()
        assert names(page) == ["stem", "block/b", "block/a"]
        page.get_by_role("button", name="Fold by module").click()
        assert names(page) == ["block", "stem"]
        assert "caches 12.0 kB" in page.inner_text("#memory")
        assert page.locator("#memory i[title^=caches]").count() == 3


def downloaded(page, button):
    with page.expect_download() as download:
        page.get_by_role("button", name=button).first.click()
    return list(csv.DictReader(download.value.path().read_text("utf-8-sig").splitlines()))


def test_the_search_and_the_sort_hold_for_the_download_the_folding_and_the_next_case(report):
    (case,) = small_run().cases
    run = replace(small_run(), cases=[replace(case, batch=1), replace(case, batch=2)])
    with report(run) as page:
        page.locator("#layers").get_by_role("button", name="Time", exact=True).click()
        page.get_by_label("Search layers").fill("fire forward")
        page.get_by_label("Run and case").select_option("batch 2")
        assert names(page) == ["fire2/expand", "fire2/squeeze"]
        rows = [(row["batch"], row["layer"]) for row in downloaded(page, "Download CSV")]
        assert rows == [("2", "fire2/expand"), ("2", "fire2/squeeze")]
        page.get_by_label("Search layers").fill("squeeze")
        page.get_by_role("button", name="Fold by module").click()
        assert names(page) == ["fire2/squeeze"]  # A module's row is never of a part of it.
        notes = page.inner_text("#beside")
        assert "Without tracing" in notes and "--" not in notes


def test_the_download_of_cases_side_by_side_has_a_steps_optimizer(report):
    rows = [row(i, n, steady(1), direction="backward") for i, n in enumerate(["a", "(optimizer)"])]
    cases = [run_of(rows, batch=batch).cases[0] for batch in (1, 2)]
    with report(replace(small_run(), cases=cases)) as page:
        layers = [each["layer"] for each in downloaded(page, "Download this table")]
        assert layers == ["a", "a", "(optimizer)", "(optimizer)"]


def test_xla_and_tflite_in_one_run_are_compared(report):
    xla = replace(small_run().cases[0], devices=1)
    tflite = replace(xla, device="tflite", runtime="tflite", devices=None)
    with report(replace(small_run(), cases=[xla, tflite])) as page:
        assert "Whole model, A to B" in page.inner_text("#beside")


def test_figures_say_what_they_are_of(report):
    def timed(count):
        return {"in_model_ms": 1.0, "in_model": timing(*range(1, count + 1))}

    rows = [row(i, f"of{n}", steady(2), **timed(n)) for i, n in enumerate([5, 10, 100])]
    rows.append(Row(3, "(idle)", "gaps", **timed(5) | {"in_model_ms": 9.0}))
    peaks = Peaks({"float32": 1e9}, [Bandwidth(2**20, 1e9)])
    with report(run_of(rows, tracing=Tracing(5, steady(8)), peaks=peaks)) as page:
        assert page.get_by_label("Layer", exact=True).input_value() == "of5"
        for name, tails in {"of5": [], "of10": ["p90"], "of100": ["p90", "p99"]}.items():
            page.get_by_label("Layer", exact=True).select_option(name)
            assert [x for x in ("p90", "p99") if x in page.inner_text("#distribution")] == tails
        assert "timed alone" in page.inner_text("#roofline")
        assert "Of peak goes by each layer's Alone time" in page.inner_text("#layers")


def test_a_comparison_has_the_change_first_and_fits_a_phone(report):
    times = {f"block{number}/a_rather_long_name": 1.0 for number in range(112)}
    before = noisy_run(times | {"small": 0.1})
    after = replace(noisy_run(times | {"small": 0.2}).cases[0], dtype="bfloat16")
    run = replace(before, cases=[*before.cases, after])
    with report(run, viewport={"width": 390, "height": 700}) as page:
        first = page.locator("#beside tbody tr").first
        assert first.locator("td.key").inner_text() == "small"
        box = first.locator("td.slower").bounding_box()
        assert box["x"] + box["width"] <= 390
        page.get_by_label("Search this table").first.fill("block11")
        page.locator("#beside").get_by_role("button", name="Layer").first.click()
        rows = [row["layer"].split("/")[0] for row in downloaded(page, "Download this table")]
        assert rows == ["block11", "block110", "block111"]


@pytest.mark.parametrize("width", [390, 1280])
def test_odd_and_long_names_leave_no_module_nameless_and_no_share_off_screen(report, width):
    run = named_run("/model/layer.0/op0", "n" * 90, "b")
    (case,) = run.cases
    fused = replace(case.rows[2], alone=Timing(), fused_into="n" * 90)
    run = replace(run, cases=[replace(case, rows=[*case.rows[:2], fused])])
    with report(run, viewport={"width": width, "height": 700}) as page:
        assert page.locator("#layers .scroll").evaluate("(x) => x.scrollWidth <= x.clientWidth")
        page.get_by_role("button", name="Fold by module").click()
        assert names(page)[0] == "model"
        assert page.locator(".parts").get_by_text("model").is_visible() == (width == 390)


def test_a_filter_keeps_the_models_shares_and_may_match_nothing(browser):
    for text, said in (
        ("head", "head: 3.00 ms, 30.0%"),
        ("typo", "No layer's name or kind matches"),
    ):
        assert command("report", saved(small_run(), "run.json"), f"--filter={text}").code == 0
        with opened(browser, Path("report.html")) as page:
            assert said in page.inner_text("main")


def test_a4_has_every_row_and_every_column_under_its_heading(report):
    def case(batch):
        rows = [row(at, f"block{at}/layer", steady(batch + 0.5)) for at in range(70)]
        return run_of(rows, batch=batch).cases[0]

    batches = range(11, 29)  # Too many for one part of a table.
    with report(replace(small_run(), cases=list(map(case, batches))), viewport=PHONE) as page:
        pages = [x.extract_text() for x in PdfReader(io.BytesIO(page.pdf(format="A4"))).pages]
        assert page.locator("#layers .scroll").is_visible()
    pages = [" ".join(text.split()) for text in pages if "/layer conv" in text or "ms " in text]
    of_layers = [text for text in pages if "1x55x55x128" in text]
    assert len(of_layers) > 1 and all("Output Params FLOPs Time Share" in x for x in of_layers)
    assert sum(text.count("1x55x55x128") for text in of_layers) == 70
    for batch in batches[1:]:  # Text that is off the paper is not in the file.
        own = [text for text in pages if text.count(f"{batch}.5 ms") > 1]
        assert len(own) > 1 and all(f"batch {batch}" in text for text in own)
        assert sum(text.count(f"{batch}.5 ms") for text in own) >= 68


def test_the_keyboard_reaches_the_table_the_icicle_and_a_charts_points(report):
    with report(small_run()) as page:
        page.keyboard.type("/head")
        assert names(page) == ["head"]
        page.locator(".icicle [tabindex='0']").focus()
        for key in ("ArrowDown", "ArrowRight", "Enter", "ArrowDown"):
            page.keyboard.press(key)
        expect(page.locator("#modules .readout")).to_have_text("fire2/squeeze: 2.00 ms, 20.0%")
        assert page.locator(".icicle button").count() == 4
        page.locator("#roofline svg").focus()
        page.keyboard.press("ArrowRight")
        expect(page.locator("#roofline .readout")).to_have_text("stem: 2.00M FLOP/s")


def test_a_real_sweep_has_every_section_and_fits_a_phone_in_the_dark(report):
    write("net.py", NET)
    assert command("layers", *NET_ARGS, "--batch=1,4", "--backward", "--runs=5").code == 0
    with report("latest", viewport={"width": 360, "height": 700}, color_scheme="dark") as page:
        wanted = {"modules", "roofline", "memory", "sweeps", "layers", "distribution", "beside"}
        assert wanted <= set(sections(page)) and "jaxprof layers net.py:Net" in page.inner_text(
            "#about"
        )
        expect(page.locator("svg[tabindex]")).to_have_count(4)
        assert page.evaluate("document.documentElement.scrollWidth") == 360
        assert not any(word in page.inner_html("main") for word in ("NaN", "undefined", "Infinity"))
        expect(page.locator("body")).to_have_css("background-color", "rgb(15, 19, 24)")
        page.get_by_role("button", name="Light or dark").click()
        expect(page.locator("body")).to_have_css("background-color", "rgb(245, 246, 248)")
        page.get_by_label("Run and case").select_option("batch 4")
        assert "4x8x8x3" in page.inner_text("header")


@pytest.mark.parametrize("run", published.ids())
def test_a_published_run_has_its_credit_and_only_the_sections_that_it_has_data_for(report, run):
    with report(run) as page:
        assert "Figures from" in page.inner_text("#about") and "memory" not in sections(page)
        assert ("roofline" in sections(page)) == ("boda" in run)
        assert ("sweeps" in sections(page)) == ("a100" in run or "onnx" in run)
        assert not any(word in page.inner_html("main") for word in ("NaN", "undefined", "Infinity"))


def test_two_runs_are_compared(report):
    times = dict.fromkeys("abcde", 1.0)
    with report(noisy_run(times), noisy_run(times | {"c": 2.0})) as page:
        assert page.locator("#beside tbody td").first.inner_text() == "c"
        expect(page.locator("#beside td.slower")).to_have_count(1)


def test_names_stay_text(report):
    hostile = ["</script><script>console.log(1)</script>", "<img src=x>/<!--", "$data", "[red]"]
    run = replace(named_run(*hostile), model="</title><b>", command=["jaxprof", "<i>"])
    with report(run, run) as page:
        assert names(page) == hostile and page.title() == "</title><b> · jaxprof"
        assert page.locator("img").count() == 0


def test_five_thousand_rows_are_all_searched_and_sorted_but_drawn_a_page_at_a_time(report):
    with report(named_run(*(f"block{i // 10}/layer{i}" for i in range(5000)))) as page:
        assert len(names(page)) == 75
        page.locator("#layers th button").first.click()
        assert names(page)[0] == "block499/layer4999"
        page.locator("#layers .scroll").evaluate("(box) => (box.scrollTop = box.scrollHeight)")
        expect(page.locator("#layers tbody tr")).to_have_count(150)
        page.get_by_label("Search layers").fill("layer1234")
        assert names(page) == ["block123/layer1234"]


def test_a_fused_row_says_where_its_time_is_and_is_not_shown_as_zero(report):
    with report(traced_run()) as page:
        fused = page.locator("#layers tbody tr").nth(2).inner_text()
        assert "→\xa0fire2/left" in fused and "0 µs" not in fused


def test_compute_is_held_against_communication_by_module(report):
    run = traced_run()
    (case,) = run.cases
    sent = {"comm_ms": 3.0, "comm_exposed_ms": 1.0, "comm_bytes": 2000, "comm_estimated": True}
    rows = [replace(row, **sent) if row.layer == "fire2/left" else row for row in case.rows]
    with report(replace(run, cases=[replace(case, rows=rows)])) as page:
        chart = page.locator("#communication")
        assert cells(page, "Exposed")[1] == "1.00 ms^"
        figures = "2.00 ms compute, 1.00 ms^ exposed of 3.00 ms^, 2.00 kB"
        assert chart.locator(".stacks span").all_inner_texts()[:2] == ["fire2/left", figures]
        widths = [
            x.bounding_box()["width"] for x in chart.locator(".stack").first.locator("i").all()
        ]
        assert [width / widths[1] for width in widths] == pytest.approx([2, 1, 2], rel=0.02)
        chart.get_by_label("Depth of modules").select_option("Depth 1")
        name, figures = chart.locator(".stacks span").all_inner_texts()[:2]
        assert name == "fire2" and figures.startswith("4.00 ms compute, 1.00 ms^")
    with report(run) as page:
        assert "communication" not in sections(page)


def test_a_sustained_run_has_a_curve_for_each_sensor_that_was_read(report):
    def without_power(at_s):
        return replace(heating(240)(at_s), watts=None)

    run = small_run()
    log = log_of(lambda now: 0.02 if now < 240 else 0.04, 30, 600, without_power)
    after = Aftermath(8.0, 12.0, [SlowerLayer("stem", 1.0, 2.5)])
    with report(replace(run, cases=[log.added_to(run.cases[0], after)])) as page:
        section = page.locator("#sustained")
        expect(section.locator("svg")).to_have_count(5)
        expect(section.locator("rect.throttled")).to_have_count(5)
        section.get_by_label("Temperature over time").press("End")
        expect(section).to_contain_text("Temperature at 10:00: 85 °C, throttled")
        expect(section).to_contain_text("no sensor could be read: Power")
        expect(section.locator("tbody")).to_contain_text("+150%")


def cells(page, title, section="#layers"):
    return page.locator(f"{section} td[data-title='{title}']").all_inner_texts()


def with_rows(run, rows):
    return replace(run, cases=[replace(run.cases[0], rows=rows)])


def step_run():
    """A training step with noisy, estimated and fused rows, and a name like a formula."""

    def inside(name, ms, **fields):
        timed = {"in_model_ms": float(ms), "in_model": steady(ms)}
        return row(0, name, steady(ms), **timed | fields)

    shaky = Timing.of([Burst(0, at, [ms] * 3) for at, ms in enumerate([9.0, 30, 70, 20, 50, 11])])
    back = {"direction": "backward"}
    across = {"fused_into": "drop9", "fused_into_direction": "forward", **back}
    rows = [
        inside("conv1", 3),
        inside("conv10", 30),
        inside("block0/attn", 30, in_model=shaky),
        inside("block0/mlp/fc1", 10, in_model=shaky),
        row(0, "block0/mlp/act", steady(1), kind="relu", fused_into="block0/mlp/fc1"),
        inside("block1/mlp/fc1", 12, in_model_estimated=True),
        row(0, "add", steady(1), kind="add", fused_into="block1/mlp/fc1"),
        inside("=cmd/a", 1),
        inside("drop9", 1),
        row(0, "drop9", steady(1), **across),
        inside("block0/attn", 2, **back),
        inside("conv10", 4, **back),
        inside("conv1", 5, **back),
        Row(0, "(idle)", "gaps", in_model_ms=90.0, in_model=steady(90)),
    ]
    return with_rows(traced_run(), [replace(each, index=at) for at, each in enumerate(rows)])


def test_back_reload_and_a_copied_link_keep_all_that_was_chosen(report):
    other = with_rows(small_run(), [replace(x, alone=steady(7)) for x in small_run().rows])

    def state():
        controls = page.locator("select, input").evaluate_all("(all) => all.map((x) => x.value)")
        return controls, page.inner_text("main"), page.get_attribute("html", "data-theme")

    with report(small_run(), other) as page:
        at_first = state()
        page.get_by_label("Run and case").select_option(index=1)
        page.get_by_label("Search layers").fill("e")
        page.get_by_role("button", name="Fold by module").click()
        page.locator("#layers [aria-expanded]").click()
        page.locator("#layers").get_by_role("button", name="Layer", exact=True).click()
        page.get_by_label("Search this table").fill("fire*/s")
        page.locator("#beside").get_by_role("button", name="B/A").click()
        page.locator(".icicle").get_by_label("fire2:").click()
        page.get_by_role("button", name="Light or dark").click()
        page.get_by_role("link", name="About").click()
        assert names(page) == ["fire2", "expand", "squeeze", "head", "stem"]
        assert cells(page, "Time")[1] == "7.00 ms"
        assert cells(page, "Layer", "#beside") == ["fire2/squeeze"]
        link = page.url
        page.reload()
        chosen = state()
        assert names(page) == ["fire2", "expand", "squeeze", "head", "stem"]
        assert chosen[0][:2] == ["B: net, " + other.cases[0].label, "fire*/s"]
        assert chosen[2] == "dark" and page.locator(".icicle button").count() == 4
        assert page.locator("#beside th[aria-sort=descending]").inner_text() == "B/A"
        expect(page.locator("#about")).to_be_in_viewport()
        page.goto("about:blank")
        page.go_back()
        assert state()[0] == chosen[0] and cells(page, "Time")[1] == "7.00 ms"
        page.go_back()
        page.go_back()
        expect(page.locator("#layers tbody tr")).to_have_count(4)
        assert state()[0] == at_first[0] and cells(page, "Time")[0] == "1.00 ms"
        page.goto(link)
        expect(page.locator("#layers tbody tr")).to_have_count(5)
        assert state()[0] == chosen[0]
        page.goto(link.split("#")[0] + "#case=99&sort=none&module=%&theme=x&open=y")
        expect(page.locator("#layers tbody tr")).to_have_count(4)
        assert state()[0] == at_first[0]


def test_folded_rows_with_their_marks_bars_and_csv_are_those_of_show(report):
    def shown(depth):
        return command("show", "0.json", f"--depth={depth}", "--format=csv").rows

    with report(step_run()) as page:
        page.get_by_role("button", name="Fold by module").click()
        expect(page.get_by_role("status")).to_have_text("12 rows, folded from 14")
        rows = downloaded(page, "Download CSV")
        assert rows == shown(1) and rows[5]["layer"] == "'=cmd"
        table = " ".join(command("show", "0.json", "--depth=1").out.split())
        times = cells(page, "In model")
        assert times[2].endswith("~") and times[3] == "12.0 ms^"
        assert all(f" {time} " in table for time in times)
        assert cells(page, "Share")[4].split() == ["→", "block1"]
        bars = [x.bounding_box()["width"] for x in page.locator("#layers .meter i").all()]
        assert bars[1:3] == pytest.approx([90 * 30 / 40, 90], abs=0.1) and max(bars) == bars[2]
        page.locator("#layers [aria-expanded]").first.click()
        assert downloaded(page, "Download CSV")[3:5] == shown(2)[2:4]


def test_each_download_has_a_name_of_its_own(report):
    def file_names():
        for button in page.get_by_role("button", name="Download").all():
            with page.expect_download() as download:
                button.click()
            yield download.value.suggested_filename

    with report(replace(small_run(), id="one"), replace(small_run(), id="two")) as page:
        assert list(file_names()) == ["one-vs-two-comparison.csv", "one-layers.csv", "one.csv"]
        page.get_by_label("Run and case").select_option(index=1)
        page.get_by_role("button", name="Fold by module").click()
        assert list(file_names())[1:] == ["two-modules.csv", "two.csv"]


def test_a_search_takes_the_patterns_of_show_and_the_names_that_the_page_writes(report):
    def found(text):
        page.get_by_label("Search layers").fill(text)
        return names(page)

    with report(step_run(), step_run()) as page:
        for text in ("block*/mlp", "RELU", "conv1", "block[!0]", "c?nv1?", "(idle)", "[9-0]", "["):
            rows = command("show", "0.json", f"--filter={text}", "--format=csv").rows
            assert [x.removesuffix(" (backward)") for x in found(text)] == [
                each["layer"] for each in rows
            ]
        assert found("conv1 (backward)") == ["conv1 (backward)"]
        assert found("block0 (backward)") == ["block0/attn (backward)"]
        assert found("→ drop9 (forward)") == ["drop9"] and found("fc1 (backward)") == []
        page.get_by_role("button", name="Fold by module").click()
        assert found("block*/mlp") == ["block0/mlp", "block1"]
        page.get_by_label("Search this table").fill("conv10 (backward)")
        assert cells(page, "Pass", "#beside") == ["backward"]


def is_all_on_screen(page):
    beyond = "(all) => all.filter((x) => x.getBoundingClientRect().right > 360).length"
    return page.locator("main *").evaluate_all(beyond) == 0


def test_a_phone_has_fused_rows_by_name_and_says_what_it_leaves_out(report):
    (case,) = step_run().cases
    rows = [*case.rows, *(replace(case.rows[0], layer=f"x{at}", index=20 + at) for at in range(16))]
    run = replace(step_run(), cases=[replace(case, rows=rows, batch=x) for x in (1, 2, 4)])
    with report(run, viewport=PHONE) as page:
        assert is_all_on_screen(page)
        assert cells(page, "Share")[9].split() == ["→", "drop9", "(forward)"]
        assert cells(page, "batch 4", "#beside")[9] == "→ #8 drop9 (forward)"
        layers = page.locator("#layers")
        expect(layers).to_contain_text("Show more rows (5 left)")
        expect(layers).to_contain_text(
            "No room for #, Kind, Output, Params, FLOPs, Alone, Samples."
        )
        layers.get_by_role("button", name="Show all columns").click()
        assert layers.get_by_text("1x55x55x128").first.is_visible() and is_all_on_screen(page)
        page.locator(".parts").get_by_text("Forward").click()
        expect(page.locator(".parts")).to_contain_text("The other 14 of 22")
        page.get_by_role("button", name="List all 22").click()
        assert page.locator(".parts").get_by_text("drop9").is_visible()


def test_a_phone_has_a_jobs_causes_and_a_comparisons_times(report):
    job = Path(__file__).parents[1] / "data/runs/job.json.gz"
    Path("job.json").write_bytes(gzip.decompress(job.read_bytes()))
    with report("job.json", viewport=PHONE) as page:
        assert is_all_on_screen(page) and page.locator("td[hidden]").count() == 0
        assert page.locator("#compiles").get_by_text("first call").is_visible()
    with report("published:googlenet-boda", viewport=PHONE) as page:
        assert is_all_on_screen(page) and "These are the 12 longest of" in page.inner_text("main")
        for title in ("A", "Change", "Verdict"):
            assert page.locator(f"#beside td[data-title={title}]").first.is_visible()


@pytest.mark.parametrize("width", [360, 1280])
def test_the_layers_furthest_below_the_roofline_have_clear_labels_and_a_column(report, width):
    shares = {"long": 0.4, "b0/norm": 0.03, "b1/norm": 0.02, "soft": 0.04, "gelu": 0.05}
    shares |= {"pool": 0.06, **{f"other{at}": 0.07 + at / 100 for at in range(12)}}
    rows = [
        row(at, name, steady(ms), flops=round(share * ms * 1e8), bytes=round(share * ms * 1e6))
        for at, (name, share) in enumerate(shares.items())
        for ms in [50 if name == "long" else 1]
    ]
    rows = [replace(each, compute_dtype="float32") for each in rows]
    run = run_of(rows, peaks=Peaks({"float32": 1e11}, [Bandwidth(2**20, 1e10)]))
    with report(run, viewport={"width": width, "height": 700}) as page:
        listed = ["b1/norm, at 2%", "soft, at 4%", "gelu, at 5%", "pool, at 6%"]
        expect(page.locator("#roofline li")).to_have_text(listed)
        expect(page.locator("#roofline text.strong")).to_have_count(5)
        corners = "(all) => all.map((x) => x.getBoundingClientRect().toJSON())"
        labels = page.locator("#roofline text.strong").evaluate_all(corners)
        dots = page.locator("#roofline .dot").evaluate_all(corners)
        for a, b in [*combinations(labels, 2), *((x, dot) for x in labels for dot in dots)]:
            sides = ("left", "right"), ("top", "bottom")
            assert any(a[end] <= b[start] or b[end] <= a[start] for start, end in sides)
        page.goto(page.url + "#sort=Of+peak")
        expect(page.locator("#layers td.name").first).to_have_text("b1/norm")
        ranked = command("show", "0.json", "--sort=peak", "--format=csv").rows
        assert names(page) == [each["layer"] for each in ranked]
        assert cells(page, "Of peak")[:3] == ["2%", "3%", "4%"]


def test_a_sweeps_curves_have_the_times_of_its_table(report):
    (case,) = traced_run().cases
    slower = [replace(x, in_model_ms=9.0) if x.layer == "stem" else x for x in case.rows]
    cases = [replace(case, batch=1), replace(case, batch=2, rows=slower)]
    with report(replace(traced_run(), cases=cases)) as page:
        chart, readout = page.get_by_label("Layers. The left"), page.locator("#sweeps .readout")
        for key in ("Home", "ArrowRight"):
            chart.press(key)
        assert cells(page, "batch 2", "#beside")[0] == "9.00 ms"
        expect(readout.last).to_have_text("stem, 2: 9.00 ms, 4.50 ms for each example")
        page.get_by_label("Layers' times").select_option("Alone")
        chart.press("Home")
        expect(readout.last).to_have_text("stem, 1: 5.00 ms, 5.00 ms for each example")
