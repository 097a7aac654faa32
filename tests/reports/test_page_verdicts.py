"""What the HTML report shows of `tune`, of `layers --against` and of runs on data."""

import csv
import json
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest
from playwright.sync_api import expect
from support.browser import opened
from support.commands import jaxprof as command
from support.runs import noisy_run, row, run_of, saved, steady
from support.samples import sample
from support.searches import PATCH, SOURCE, saved_search

from jaxprof.results.profile import GateResult
from jaxprof.results.quality import Estimate, Quality
from jaxprof.results.store import RunStore
from jaxprof.runner.saving import save

pytestmark = [pytest.mark.one_python, pytest.mark.xdist_group("browser")]

QUALITY = Quality("photos", 400, agreement=Estimate(0.99, 0.975, 0.997))


@pytest.fixture
def report(browser):
    def of(*runs, **options):
        assert command("report", *runs).code == 0
        return opened(browser, Path("report.html"), **options)

    return of


def words(text):
    return " ".join(text.split())


def lacking(page, terminal):
    """The terminal's lines after its header that the page does not have."""
    text, lines = words(page.inner_text("main")), terminal.split("\n\n", 1)[1].splitlines()
    return [line for line in lines if words(line.strip("─")) not in text]


def test_after_a_search_it_has_the_terminals_words_and_the_layers_before_and_after(report):
    result = saved_search()
    with report() as page:
        assert lacking(page, result.render()) == []
        expect(page.locator("#beside h2")).to_have_text("Before and after")
        assert page.locator("#beside td.key").first.inner_text() == "dw"
        assert page.locator("#candidates td.faster").count() == 1
        with page.expect_download() as download:
            page.locator("#candidates").get_by_role("button", name="Download").click()
        assert download.value.path().read_text("utf-8-sig") == result.render("csv")
        assert next(csv.DictReader(result.render("csv").splitlines()))["best"] == "true"


def test_the_code_can_be_copied_and_the_diff_applies(report):
    result = saved_search(module_file="faster.py")
    Path("net.py").write_text(SOURCE)
    with report(viewport={"width": 360, "height": 720}) as page:
        page.context.grant_permissions(["clipboard-read", "clipboard-write"])
        page.get_by_text("The text of faster.py").click()
        copied = []
        for box in page.locator(".code").all():
            box.get_by_role("button", name="Copy").click()
            expect(box).to_contain_text("Copied")
            copied.append(page.evaluate("navigator.clipboard.readText()"))
        boxes = "[...document.querySelectorAll('html, pre, #candidates .scroll')]"
        assert page.evaluate(f"{boxes}.every((each) => each.scrollWidth <= each.clientWidth)")
        expect(page.locator("#candidates td.faster")).to_be_visible()
    assert copied[0] == PATCH and result.best.module_lines in copied
    assert copied[-1] == result.best.module
    subprocess.run(["git", "apply"], input=copied[0], text=True, check=True)
    assert "unroll=4" in Path("net.py").read_text()


def test_secrets_are_masked_and_markup_stays_text(report):
    markup = "</script><img src=x onerror=alert(1)>"
    best = {
        "change": markup,
        "patch": f'{PATCH} login(token="hunter2")  # {markup}\n load("/home/ada/w.npz")\n',
        "lines": "apply(x, api_key='hunter2')\n",
    }
    result = saved_search(best, failure="It raised: password=hunter2")
    on_disk = (RunStore("traces").folder(result.tuned.id) / "profile.json").read_text()
    with report() as page:
        for text in (on_disk, Path("report.html").read_text()):
            assert "hunter2" not in text and "/home/ada" not in text
        assert markup in page.inner_text(".conclusion") and markup in page.inner_text("pre")
        assert page.locator("img").count() == 0
        expect(page.locator(".code").first).to_contain_text("*** hides a secret")


def test_a_converted_models_search_and_one_that_found_nothing(report):
    lines = "jaxprof convert net.py:Net --quantize int8 -o net.tflite\n"
    best = {"change": "int8", "patch": "", "lines": lines, "quality": QUALITY, "file_bytes": 9000}
    result = saved_search(best, runtime="tflite", model_file="net.tflite")
    with report() as page:
        assert lacking(page, result.render()) == []
        assert page.locator("pre").first.text_content() == lines
    result = saved_search(None)
    with report() as page:
        assert lacking(page, result.render()) == [] and page.locator("#beside, pre").count() == 0
        expect(page.locator(".conclusion")).to_contain_text("Nothing helped")


def test_a_tuned_run_keeps_its_search_without_the_original(report):
    result = saved_search()
    assert command("show", "-o", "tuned.json").code == 0
    with report("tuned.json", "--logdir", "elsewhere") as page:
        assert lacking(page, result.render()) == []
        expect(page.locator("#verdict")).to_contain_text(f"in run {result.original.id}, which is")

    older = json.loads(Path("tuned.json").read_text())
    older = {name: x for name, x in older.items() if name not in ("baseline", "search", "gate")}
    Path("older.json").write_text(json.dumps(older))
    with report("older.json") as page:
        assert page.locator("#verdict").count() == 0 and page.locator("#layers").count() == 1


def test_against_has_both_sides_and_the_gates_verdict(report):
    store, times = RunStore("traces"), dict.fromkeys("abcde", 1.0)
    base = save(store, noisy_run(times))
    gate = GateResult(False, ["c is slower in B."])
    save(store, replace(noisy_run(times | {"c": 2.0}), baseline=base.id, gate=gate))
    with report() as page:
        assert words(page.inner_text("#verdict")).startswith("The gate fails c is slower in B.")
        assert page.locator("#beside td.key").first.inner_text() == "c"


def test_agreement_has_a_card_and_a_folded_row_says_at_least(report):
    rows = [row(0, "block/a", steady(1)), row(1, "block/b", steady(1), flops=None)]
    with report(saved(run_of(rows, quality=QUALITY), "run.json")) as page:
        assert "Agreement 99.0% 95% interval 97.5% to 99.7%" in words(page.inner_text(".cards"))
        page.get_by_role("button", name="Fold by module").click()
        expect(page.locator("#layers tr.module")).to_contain_text("at least 2.00k")


def test_an_imported_trace_has_the_terminals_communication_columns(report):
    assert command("import", str(sample("sharded/tpu_v6e_4chips.xplane.pb"))).code == 0
    with report("latest@program=_psum") as page:
        first = page.locator("#layers tbody tr").first
        titles = "Compute", "Comm", "Exposed", "Sent"
        cells = [words(first.locator(f"[data-title='{x}']").inner_text()) for x in titles]
    assert cells == ["0 µs", "122 ms", "122 ms", "5.37 GB"]
    assert " ".join(cells) in words(command("show", "latest@program=_psum").out)
