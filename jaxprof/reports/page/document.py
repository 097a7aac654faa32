"""The report: one HTML file that holds its data, its style and its code."""

import base64
import hashlib
import html
import json
from collections.abc import Sequence
from pathlib import Path
from string import Template

from jaxprof.analysis.views import View
from jaxprof.reports.page.data import page_data
from jaxprof.reports.sheet import printable
from jaxprof.results.profile import Profile

_PARTS = Path(__file__).with_name("parts")
_SCRIPTS = (
    "elements.js",
    "address.js",
    "search.js",
    "fitting.js",
    "plot.js",
    "charts.js",
    "communication.js",
    "icicle.js",
    "tables.js",
    "layers.js",
    "job.js",
    "sustained.js",
    "verdicts.js",
    "main.js",
)


def page_script() -> str:
    """The parts of the page's code, joined. They share one scope, so `make lint` checks this."""
    return "\n".join(['"use strict";', *map(_read_part, _SCRIPTS)])


def render_page(profiles: Sequence[Profile], view: View) -> str:
    script = page_script()
    data = json.dumps(page_data(profiles, view), separators=(",", ":"), allow_nan=False)
    models = dict.fromkeys(printable(profile.model) for profile in profiles)
    return Template(_read_part("page.html")).substitute(
        title=html.escape(", ".join(models)),
        style=_read_part("page.css") + _read_part("verdicts.css"),
        script=script,
        # The page's policy lets this one script run, and lets nothing be fetched.
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        data=data.replace("<", "\\u003c"),
    )


def _read_part(name: str) -> str:
    return (_PARTS / name).read_text(encoding="utf-8")
