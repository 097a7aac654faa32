"""The report's main paths, in a real Firefox."""

import pytest
from support.boards import wait_for
from support.browser import firefox
from support.commands import jaxprof as command
from support.runs import noisy_run, saved, small_run
from support.searches import saved_search

pytestmark = pytest.mark.one_python


def test_charts_search_sort_folding_and_a_comparison(tmp_path):
    def texts(selector):
        return [each.text for each in browser.find_elements("css selector", selector)]

    def press(name):
        browser.find_element("xpath", f"//*[@id='layers']//button[text()='{name}']").click()

    def visit(*runs):
        names = [saved(run, f"{number}.json") for number, run in enumerate(runs)]
        assert command("report", *names, "-o", f"{len(runs)}.html").code == 0
        browser.navigate((tmp_path / f"{len(runs)}.html").as_uri())

    with firefox(tmp_path / "profile") as browser:
        visit(small_run())
        press("Time")
        assert texts("#layers td.name") == ["fire2/expand", "head", "fire2/squeeze", "stem"]
        browser.find_element("css selector", "#layers input").send_keys("f*2/")
        press("Fold by module")
        assert texts("#layers td.name") == ["fire2"] and "fire2" in texts(".icicle button")
        wait_for(lambda: texts("#roofline circle"))
        browser.refresh()
        assert texts("#layers td.name") == ["fire2"]
        assert texts("#layers [role=status]") == ["1 row, folded from 2 of 4: 6.00 ms, 60.0%"]

        times = dict.fromkeys("abcde", 1.0)
        visit(noisy_run(times), noisy_run(times | {"c": 2.0}))
        assert texts("#beside td.key")[0] == "c" and texts("#beside td.slower") == ["slower"]

        browser.find_element("css selector", "#top option:last-child").click()
        of_b = texts("#layers td[data-title=Time]")
        browser.navigate("about:blank")
        browser.go_back()
        browser.refresh()
        assert texts("#top option:checked")[0].startswith("B")
        assert texts("#layers td[data-title=Time]") == of_b
        browser.go_back()
        wait_for(lambda: texts("#top option:checked")[0].startswith("A"))
        assert texts("#layers td[data-title=Time]") != of_b

        result = saved_search()
        assert command("report", "-o", "search.html").code == 0
        browser.navigate((tmp_path / "search.html").as_uri())
        assert texts(".conclusion")[0].startswith("Make this change: unroll the scan.")
        assert texts("#candidates td.faster") == ["faster"] and texts("#beside td.key")[0] == "dw"
        diff = browser.find_element("css selector", ".code pre")
        assert diff.get_property("textContent") == result.best.patch
        browser.find_element("css selector", ".code button").click()
        wait_for(lambda: texts(".code [aria-live]")[0] == "Copied")
