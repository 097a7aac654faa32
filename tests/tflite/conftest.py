from contextlib import ExitStack
from functools import cache

import pytest
from support.converter_server import converter_server

from jaxprof.backends.tflite.converter import failures


@pytest.fixture(scope="session")
def start_converter_server():
    with ExitStack() as stack:
        yield cache(lambda: stack.enter_context(converter_server()))


@pytest.fixture(autouse=True)
def forked_converter(request, monkeypatch, start_converter_server):
    """Saves each conversion its imports, unless the test uses `fresh_converter`."""
    if "fresh_converter" not in request.fixturenames:
        monkeypatch.setattr(failures, "run_converter", lambda *x: start_converter_server()(*x))


@pytest.fixture
def fresh_converter(monkeypatch, tmp_path):
    """The converter's process starts as it does for a user, and no conversion is cached."""
    monkeypatch.setenv("JAXPROF_CACHE_DIR", str(tmp_path / "cache"))
