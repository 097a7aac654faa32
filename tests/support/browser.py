"""Real Chromium and Firefox, with their networks off."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import pytest
from playwright.sync_api import sync_playwright

from support.boards import wait_for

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
def firefox(profile):
    """Playwright needs a Firefox of its own making, so Mozilla's driver serves."""
    from marionette_driver.marionette import Marionette

    if not (program := shutil.which("firefox-esr") or shutil.which("firefox")):
        pytest.skip("needs Firefox on PATH")
    profile.mkdir()
    settings = {
        "marionette.port": 0,
        "network.dns.disabled": "true",
        # Without these, Firefox starts processes and pages that no test uses.
        "browser.startup.page": 0,
        "browser.newtab.preload": "false",
        "browser.newtabpage.enabled": "false",
        "dom.ipc.processPrelaunch.enabled": "false",
    }
    (profile / "user.js").write_text(
        "".join(f'user_pref("{x}", {y});\n' for x, y in settings.items())
    )
    arguments = [program, "--headless", "--marionette", "--no-remote", "--profile", profile]
    home, port = os.environ | {"HOME": str(profile)}, profile / "MarionetteActivePort"
    with subprocess.Popen(arguments, env=home) as process:
        try:
            wait_for(lambda: port.exists() and port.read_text())
            browser = Marionette("127.0.0.1", int(port.read_text()))
            browser.start_session()
            yield browser
            browser.delete_session()
        finally:
            process.terminate()


@contextmanager
def opened(browser, file, viewport=None, color_scheme="light"):
    """Fails if the page logs anything, raises, or asks for anything but itself.

    Each browser keeps one tab for all its files, since a new tab starts a new process.
    """
    if not browser.contexts:
        browser.new_context(offline=True).new_page()
    (page,) = browser.contexts[0].pages
    page.set_viewport_size(viewport or {"width": 1280, "height": 720})
    page.emulate_media(color_scheme=color_scheme)
    address, complaints = file.resolve().as_uri(), []
    listeners = {
        "console": lambda message: complaints.append(message.text),
        "pageerror": lambda error: complaints.append(str(error)),
        "request": lambda request: request.url == address or complaints.append(request.url),
    }
    for event, listener in listeners.items():
        page.on(event, listener)
    try:
        page.goto(address)
        yield page
        page.evaluate("new Promise((done) => requestAnimationFrame(() => setTimeout(done)))")
        assert complaints == []
    finally:
        for event, listener in listeners.items():
            page.remove_listener(event, listener)
