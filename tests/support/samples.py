"""Other people's files, which are kept beside the repository and not in it."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_SAMPLES = Path(os.environ.get("JAXPROF_SAMPLES", ROOT.parent / "shared" / "samples"))


def sample(name):
    if not (_SAMPLES / name).exists():
        pytest.skip(f"needs the sample {name}; JAXPROF_SAMPLES names their folder")
    return _SAMPLES / name
