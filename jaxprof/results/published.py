"""The reference runs that come with jaxprof: other people's figures, each with its credit."""

from pathlib import Path

from jaxprof.errors import RequestError, did_you_mean
from jaxprof.results.file_format.json_file import read_json
from jaxprof.results.profile import Profile

PREFIX = "published:"
FOLDER = Path(__file__).with_name("published_runs")


def ids() -> list[str]:
    return sorted(PREFIX + file.stem for file in FOLDER.glob("*.json"))


def load(run_id: str) -> Profile:
    if run_id not in ids():
        raise RequestError(
            f"There is no published run '{run_id.removeprefix(PREFIX)}'.",
            f"{did_you_mean(run_id, ids())}There are {', '.join(ids())}.",
        )
    return read_json(FOLDER / f"{run_id.removeprefix(PREFIX)}.json")
