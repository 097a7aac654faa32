"""Chooses some of a run's cases, as `RUN@1` and `RUN@batch=8,device=cpu` do."""

from dataclasses import replace

from jaxprof.errors import RequestError
from jaxprof.results.profile import Case, Profile

# What sets a run's cases apart.
SETTINGS = (
    *("program", "device", "devices", "runtime", "accelerator", "signature"),
    *("batch", "size", "dtype", "quantize", "threads", "host"),
)


def select_cases(profile: Profile, choice: str) -> Profile:
    wanted = [part.strip().partition("=") for part in choice.split(",")]
    cases = [
        case
        for index, case in enumerate(profile.cases)
        if all(_fits(index, case, name, value) for name, _, value in wanted)
    ]
    if not cases:
        raise RequestError(
            f"No case of {profile.id or profile.model} is '{choice}'.",
            f"Give a setting, as in @batch=8, or a number: {describe_cases(profile)}.",
        )
    return replace(profile, cases=cases, job=[], plan=None)


def _fits(index: int, case: Case, name: str, value: str) -> bool:
    if name not in (*SETTINGS, "location"):
        return name == str(index) and not value
    own = str(getattr(case, name) or "none")
    return own in (value, f"{value}x{value}", f"{value}:0", f"ssh://{value}")


def describe_cases(profile: Profile) -> str:
    """Each case's number, and the settings that set it apart."""
    telling = [name for name in SETTINGS if len({getattr(c, name) for c in profile.cases}) > 1]
    return "; ".join(
        " ".join([f"@{index}", *(f"{name}={getattr(case, name) or 'none'}" for name in telling)])
        for index, case in enumerate(profile.cases)
    )
