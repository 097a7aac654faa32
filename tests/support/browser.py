"""Real Chromium, with its network off."""

import os
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

_NAMES = ("chromium", "chromium-browser", "google-chrome")
_QUIET = ["--disable-gpu", "--disable-quic", "--disable-component-update", "--disable-sync"]


@contextmanager
def chromium():
    program = os.environ.get("JAXPROF_CHROMIUM") or next(filter(None, map(shutil.which, _NAMES)), 0)
    if not program:
        pytest.skip("needs Chromium on PATH, or named by JAXPROF_CHROMIUM")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=program, args=_QUIET)
        yield browser
        browser.close()


@contextmanager
def opened(browser, file, **options):
    """Fails if the page logs anything, raises, or asks for anything but itself."""
    context, complaints = browser.new_context(offline=True, **options), []
    page, address = context.new_page(), file.resolve().as_uri()
    page.on("console", lambda message: complaints.append(message.text))
    page.on("pageerror", lambda error: complaints.append(str(error)))
    page.on("request", lambda request: request.url == address or complaints.append(request.url))
    try:
        page.goto(address)
        yield page
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        assert complaints == []
    finally:
        context.close()
