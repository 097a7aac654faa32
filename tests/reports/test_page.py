"""The HTML report, in a real browser."""

import csv
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import chromium, opened
from support.commands import NET, NET_ARGS, write
from support.commands import jaxprof as command
from support.runs import named_run, noisy_run, row, run_of, saved, small_run, steady, traced_run
from support.sustained import heating, log_of

from jaxprof.results import published
from jaxprof.results.sustained import Aftermath, SlowerLayer
from jaxprof.results.timing import Timing

pytestmark = [pytest.mark.one_python, pytest.mark.xdist_group("browser")]


@pytest.fixture(scope="module")
def browser():
    with chromium() as running:
        yield running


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
        assert names(page) == ["fire2"] and "2.00 ms" in page.inner_text("#layers tr.module")
        notes = page.inner_text("#beside")
        assert "Without tracing" in notes and "--" not in notes


def test_the_download_of_cases_side_by_side_has_a_steps_optimizer(report):
    rows = [row(i, n, steady(1), direction="backward") for i, n in enumerate(["a", "(optimizer)"])]
    cases = [run_of(rows, batch=batch).cases[0] for batch in (1, 2)]
    with report(replace(small_run(), cases=cases)) as page:
        layers = [each["layer"] for each in downloaded(page, "Download this table")]
        assert layers == ["a", "a", "(optimizer)", "(optimizer)"]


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


def test_all_rows_are_printed(report):
    with report(named_run(*map(str, range(900)))) as page:
        page.pdf()
        assert len(names(page)) == 900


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
        assert len(names(page)) == 200
        page.get_by_role("button", name="#", exact=True).click()
        assert names(page)[0] == "block499/layer4999"
        page.locator("#layers .scroll").evaluate("(box) => (box.scrollTop = box.scrollHeight)")
        expect(page.locator("#layers tbody tr")).to_have_count(400)
        page.get_by_label("Search layers").fill("layer1234")
        assert names(page) == ["block123/layer1234"]


def test_a_fused_row_says_where_its_time_is_and_is_not_shown_as_zero(report):
    with report(traced_run()) as page:
        fused = page.locator("#layers tbody tr").nth(2).inner_text()
        assert "→ fire2/left" in fused and "0 µs" not in fused


def test_compute_is_held_against_communication_by_module(report):
    run = traced_run()
    (case,) = run.cases
    sent = {"comm_ms": 3.0, "comm_exposed_ms": 1.0, "comm_bytes": 2000, "comm_estimated": True}
    rows = [replace(row, **sent) if row.layer == "fire2/left" else row for row in case.rows]
    with report(replace(run, cases=[replace(case, rows=rows)])) as page:
        chart = page.locator("#communication")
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
