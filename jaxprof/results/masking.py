"""Makes a run fit to share: no secret, and no path of a home folder, in any of its texts."""

import os
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from jaxprof.results import secrets
from jaxprof.results.job import (
    STATIC,
    ArgumentChange,
    Compile,
    FailedAllocation,
    JobPart,
    MemoryGrowth,
    Slowdown,
    SourceLocation,
)
from jaxprof.results.largest import Largest
from jaxprof.results.patterns import MappedSwitch, Patterns, Promotion, SavingScan
from jaxprof.results.profile import Case, Profile
from jaxprof.results.quality import Quality
from jaxprof.results.search import Candidate, SearchResult
from jaxprof.results.secrets import MASK

_Mask = Callable[[str], str]
_Text = TypeVar("_Text", bound=str | None)
_Located = TypeVar("_Located", Promotion, MappedSwitch, SavingScan)

# Where systems keep their users' folders. A run may have been made by another user, or elsewhere.
_USUAL_HOMES = r"(?:/[\w.-]+){0,2}?/(?:home\d*|Users)/[\w.@-]+|/root|[A-Z]:\\Users\\[\w.@ -]+"
_LITERAL_OR_COMMENT = re.compile(
    r"""(?P<prefix>\b[rbfuRBFU]{1,2})?(?P<quote>"{3}|'{3}|["'])"""
    r"""(?P<body>(?:\\.|\\$|(?!(?P=quote))[^\\])*)(?P<end>(?P=quote))?|\#.*"""
)
_NUMBER_WITH_A_NAME = re.compile(r"(\w+)(\s*=\s*)(\d+)\b")
# As in `token="`, `token: str = "`, `"token": "`, `env["TOKEN"] = "` and `get("TOKEN", "`.
_NAME_BEFORE_A_VALUE = re.compile(
    r"""(?P<name>[\w-]+)(?:(?:\s*:\s*\w+)?\s*==?|["']\]?\s*[=:]|(?<=[A-Z])["'],)\s*$"""
)
_LONGEST_NAME = 200
# A static value is saved as its `repr`, or else as a description that starts in one of these ways.
_DESCRIPTIONS = ("a ", "the function ")
_PLAIN_LITERAL = re.compile(r"\W{0,3}|(b?float|u?int|complex)\d+|bool|[fiu][1248]?|[rwa]b?")


def mask_profile(profile: Profile, keeps_paths_of_request: bool = False) -> Profile:
    """`keeps_paths_of_request` leaves the home folder in the command, which --resume runs again."""
    known = secrets.secrets_in_command(profile.command or ()) | secrets.secrets_in_environment()
    without_home = _home_remover()

    def mask(text: str) -> str:
        return without_home(secrets.mask_text(text, known))

    def mask_sentence(text: str) -> str:
        return without_home(secrets.mask_urls(text, known))

    def for_request(text: str) -> str:
        return text if keeps_paths_of_request else without_home(text)

    def mask_setting(name: str, value: str) -> str:
        is_secret = secrets.is_secret_value(name, value)
        return MASK if is_secret else for_request(secrets.mask_text(value, known))

    command, plan = profile.command, profile.plan
    if command:
        command = [for_request(word) for word in secrets.mask_command(command, known)]
    if plan:
        plan = replace(plan, failed=_mask_values(plan.failed, mask))
    return replace(
        profile,
        model=for_request(profile.model),
        command=command,
        settings={name: mask_setting(name, value) for name, value in profile.settings.items()},
        machine=_mask_values(profile.machine, mask),
        cases=[_mask_case(case, mask_sentence, without_home) for case in profile.cases],
        job=[_mask_job(part, mask, without_home) for part in profile.job],
        plan=plan,
        largest=_mask_largest(profile.largest, mask) if profile.largest else None,
        search=profile.search and _mask_search(profile.search, mask_sentence, known),
    )


def mask_swept(values: Mapping[str, str]) -> dict[str, str]:
    """Masks the whole of each swept value that would be masked after --arg."""
    if not values:
        return {}
    known, without_home = secrets.secrets_in_environment(), _home_remover()

    def mask(name: str, value: str) -> str:
        if re.fullmatch(rf"{re.escape(MASK)}\d{{1,3}}", value):  # The number is its position.
            return value
        word = name + "=" + value.strip("'\"")
        return without_home(value) if secrets.mask_command([word], known) == [word] else MASK

    return {name: mask(name, value) for name, value in values.items()}


def _mask_largest(found: Largest, mask: _Mask) -> Largest:
    tried = [replace(x, out_of_memory=_mask_if_known(x.out_of_memory, mask)) for x in found.tried]
    reason, chip = _mask_if_known(found.reason, mask), _mask_if_known(found.chip, mask)
    return replace(found, tried=tried, reason=reason, chip=chip)


def _mask_search(found: SearchResult, mask: _Mask, known: set[str]) -> SearchResult:
    hide_home = _home_remover(MASK)  # In quotes, ~ would be a wrong path that looks right.

    def mask_error(text: str) -> str:  # It may quote an exception of the user's code.
        return mask(secrets.mask_text(text))

    def mask_path(path: str) -> str:  # for a command to paste
        return mask(hide_home(path))

    def mask_python(code: str) -> str:
        return hide_home(mask_code(code, known))

    def mask_candidate(each: Candidate) -> Candidate:
        is_command = each.lines.startswith("jaxprof ")
        return replace(
            each,
            change=mask(each.change),
            parts=list(map(mask, each.parts)),
            reason=_mask_if_known(each.reason, mask_error),
            why=_mask_if_known(each.why, mask),
            patch=mask_python(each.patch),
            patch_folder=mask_path(each.patch_folder),
            lines=mask_error(each.lines) if is_command else mask_python(each.lines),
            module=mask_python(each.module),
            module_lines=mask_python(each.module_lines),
            quality=_mask_quality(each.quality, mask),
        )

    return replace(
        found,
        candidates=list(map(mask_candidate, found.candidates)),
        best=found.best and mask_candidate(found.best),
        nearest=found.nearest and mask_candidate(found.nearest),
        not_tried=list(map(mask_error, found.not_tried)),
        failure=_mask_if_known(found.failure, mask_error),
        unchecked=_mask_if_known(found.unchecked, mask),
        lost_jobs_fix=_mask_if_known(found.lost_jobs_fix, mask),
        module_file=_mask_if_known(found.module_file, mask_path),
        model_file=_mask_if_known(found.model_file, mask),
        emit_failure=_mask_if_known(found.emit_failure, mask),
        original_quality=_mask_quality(found.original_quality, mask),
    )


def _mask_quality(quality: Quality | None, mask: _Mask) -> Quality | None:
    return quality and replace(
        quality,
        data=mask(quality.data),
        labels=_mask_if_known(quality.labels, mask),
        no_accuracy=_mask_if_known(quality.no_accuracy, mask),
        worst=quality.worst and replace(quality.worst, name=mask(quality.worst.name)),
        changed=list(map(mask, quality.changed)),
    )


def mask_code(code: str, known: Iterable[str] = ()) -> str:
    """For Python or a diff that is to be pasted, in which only a secret may change.

    In code, `key = split(rng)` names no secret, so a name counts only before a string or a number.
    """

    def mask_literal(found: re.Match[str]) -> str:
        if not found["quote"]:
            return secrets.mask_text(found[0])
        named = _NAME_BEFORE_A_VALUE.search(found.string[: found.start()][-_LONGEST_NAME:])
        is_named = named and secrets.is_secret_value(named["name"], found["body"])
        body = MASK if is_named else secrets.mask_text(found["body"])
        return f"{found['prefix'] or ''}{found['quote']}{body}{found['end'] or ''}"

    def mask_line(line: str) -> str:
        line = _LITERAL_OR_COMMENT.sub(mask_literal, line)
        return secrets.mask_tokens(_NUMBER_WITH_A_NAME.sub(_mask_number, line))

    return "\n".join(map(mask_line, secrets.mask_urls(code, known).split("\n")))


def _home_remover(in_its_place: str = "~") -> _Mask:
    own = os.path.expanduser("~").rstrip(os.sep)  # noqa: PTH111  pathlib raises if there is none.
    homes = [re.escape(own), _USUAL_HOMES] if own.startswith(os.sep) else [_USUAL_HOMES]
    pattern = re.compile(rf"(?:(?<![\w.~/-])|(?<=file://))(?:{'|'.join(homes)})(?![\w-]|\.\w)")
    return lambda text: pattern.sub(in_its_place, text)


def _mask_values(values: Mapping[str, str], mask: _Mask) -> dict[str, str]:
    return {name: mask(value) for name, value in values.items()}


def _mask_if_known(text: _Text, mask: _Mask) -> _Text | str:
    return mask(text) if isinstance(text, str) else text


def _mask_case(case: Case, mask: _Mask, without_home: _Mask) -> Case:
    # A layer's name is a key that other fields refer to, so of a row only the source is masked.
    sources = {row.source for row in case.rows if row.source}
    shortened = {source: without_home(source) for source in sources}
    deployment, chip = case.deployment, case.chip
    if deployment:
        deployment = replace(deployment, delegate=_mask_if_known(deployment.delegate, mask))
    if chip:
        chip = replace(chip, name=mask(chip.name), source=mask(chip.source))
    return replace(
        case,
        rows=[
            replace(row, source=shortened[row.source])
            if row.source and shortened[row.source] != row.source
            else row
            for row in case.rows
        ],
        sweep=mask_swept(case.sweep),
        weights=_mask_if_known(case.weights, mask),
        energy_missing=_mask_if_known(case.energy_missing, mask),
        out_of_memory=_mask_if_known(case.out_of_memory, mask),
        notes=list(map(mask, case.notes)),
        warnings=[
            replace(each, message=mask(each.message), advice=mask(each.advice))
            for each in case.warnings
        ],
        machine=_mask_values(case.machine, mask),
        compiler_options=_mask_values(case.compiler_options, mask),
        deployment=deployment,
        chip=chip,
        quality=_mask_quality(case.quality, mask),
        preprocessing=_mask_if_known(case.preprocessing, mask),
        patterns=_mask_patterns(case.patterns, without_home),
    )


def _mask_patterns(patterns: Patterns, without_home: _Mask) -> Patterns:
    def mask_sources(found: list[_Located]) -> list[_Located]:
        return [replace(x, source=_mask_if_known(x.source, without_home)) for x in found]

    return replace(
        patterns,
        promotions=mask_sources(patterns.promotions),
        switches=mask_sources(patterns.switches),
        scans=mask_sources(patterns.scans),
    )


def _mask_job(part: JobPart, mask: _Mask, without_home: _Mask) -> JobPart:
    def mask_place(place: SourceLocation) -> SourceLocation:
        return replace(place, file=without_home(place.file), text=mask_source_line(place.text))

    def mask_compile(compile: Compile) -> Compile:
        changes = [_mask_change(change, mask) for change in compile.changes]
        place = mask_place(compile.place) if compile.place else None
        if origins := compile.origins:
            origins = replace(
                origins,
                lines=[replace(x, place=x.place and mask_place(x.place)) for x in origins.lines],
                loops=[replace(x, places=list(map(mask_place, x.places))) for x in origins.loops],
            )
        return replace(compile, place=place, changes=changes, origins=origins)

    def mask_failure(failure: FailedAllocation) -> FailedAllocation:
        return replace(
            failure,
            place=failure.place and mask_place(failure.place),
            raised_at=failure.raised_at and mask_place(failure.raised_at),
            message=mask(failure.message),
            no_layers=_mask_if_known(failure.no_layers, mask),
            alive=[replace(x, place=x.place and mask_place(x.place)) for x in failure.alive],
        )

    def mask_slowdown(slowdown: Slowdown) -> Slowdown:
        parts = [replace(x, place=x.place and mask_place(x.place)) for x in slowdown.parts]
        return replace(slowdown, parts=parts)

    def mask_growth(growth: MemoryGrowth) -> MemoryGrowth:
        arrays = [replace(x, place=x.place and mask_place(x.place)) for x in growth.arrays or ()]
        return replace(growth, arrays=growth.arrays and arrays)

    return replace(
        part,
        slowdowns=list(map(mask_slowdown, part.slowdowns)),
        memory_growth=list(map(mask_growth, part.memory_growth)),
        failed_allocations=list(map(mask_failure, part.failed_allocations)),
        lines=[replace(line, place=mask_place(line.place)) for line in part.lines],
        compiles=list(map(mask_compile, part.compiles)),
        notes=list(map(mask, part.notes)),
    )


def _mask_change(change: ArgumentChange, mask: _Mask) -> ArgumentChange:
    def mask_value(value: str) -> str:
        # With its middle cut out, a text may have lost the name that marks a secret in it.
        was_cut = re.search(r"""['"].*\S\.\.\.\S|\S\.\.\.\S.*['"]""", value)
        is_value = change.what == STATIC and not value.startswith(_DESCRIPTIONS)
        if was_cut or (is_value and secrets.is_secret_value(change.argument, value)):
            return MASK
        return mask(value)

    old, new = mask_value(change.old), mask_value(change.new)
    return replace(change, argument=mask(change.argument), old=old, new=new)


def mask_source_line(line: str) -> str:
    """Masks a line's strings, since any of them may be a password, and a comment about a secret.

    A dtype, a key such as that of `batch["image"]`, and the fields of an f-string are kept.
    """

    def mask_literal(found: re.Match[str]) -> str:
        if not found["quote"]:
            words = found[0].split()
            names_a_secret = "login" in words or any(map(secrets.is_secret_name, words))
            return f"# {MASK}" if names_a_secret else secrets.mask_text(found[0])
        prefix, body = found["prefix"] or "", found["body"]
        is_key = (
            re.search(r"[\w)\]]\[$", line[: found.start()])
            and line.startswith("]", found.end())
            and body.isidentifier()
        )
        if is_key or _PLAIN_LITERAL.fullmatch(body):
            return found[0]
        fields = re.findall(r"\{[^{}'\"]+\}", body) if "f" in prefix.lower() else []
        return f"{prefix}{found['quote']}{MASK}{' '.join(fields)}{found['end'] or ''}"

    if line.count('"""') % 2 or line.count("'''") % 2:  # Either side may be the string.
        return MASK
    code = _LITERAL_OR_COMMENT.sub(mask_literal, line)
    return _NUMBER_WITH_A_NAME.sub(_mask_number, code)


def _mask_number(assignment: re.Match[str]) -> str:
    name, equals, number = assignment.groups()
    return name + equals + (MASK if secrets.is_secret_value(name, number) else number)
