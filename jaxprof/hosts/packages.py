"""Gives a host's Python this jaxprof, and whichever of its dependencies that Python lacks."""

import hashlib
import importlib.resources
import platform
import tempfile
import zipfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from jaxprof.errors import RequestError
from jaxprof.hosts.agent import Agent
from jaxprof.hosts.board_setup import Report, unpack
from jaxprof.hosts.replies import Platform
from jaxprof.hosts.wheels import Wheels, version_of

_OLDEST_PYTHON = 3, 11
_MEASURING_NEEDS = ("flax", "platformdirs", "protobuf", "rich")
_ORBAX = "orbax-checkpoint"
# The further package that reads weights, by their suffix. Any other path is an Orbax checkpoint.
_WEIGHT_READERS = {".safetensors": "safetensors", ".msgpack": None, ".npz": None}
# The host's to choose, and never sent.
_JAX_AND_ITS_DEPENDENCIES = {"jax", "jaxlib", "numpy", "scipy", "ml-dtypes", "opt-einsum"}
# Flax asks for these, and imports them only to save.
_FOR_CHECKPOINTS = {_ORBAX, "orbax-export", "tensorstore"}
_BINARY_SUFFIXES = (".so", ".dylib", ".pyd")


class _FlaxChoice(NamedTuple):
    jax: str  # the versions of JAX that the choice is for
    working: str  # the versions of Flax whose NNX loads with them
    download: str  # the version to send if this machine's is not one of those


# Flax states no upper bound on JAX, so its metadata cannot tell. Each row was found by trying.
_FLAX_CHOICES = (
    _FlaxChoice(jax="<0.11.1", working="==0.12.8", download="0.12.8"),
    _FlaxChoice(jax=">=0.11.1", working=">=0.12.10", download="0.12.12"),
)


@dataclass(frozen=True)
class Packages:
    agent: Agent
    missing: Mapping[str, str]  # the version to send, by the package's name

    @classmethod
    def of(cls, agent: Agent, weights: str | None) -> "Packages":
        """Raises RequestError for what cannot be sent: Python, JAX, and a Flax that is too old."""
        check_python(agent)
        reader = _WEIGHT_READERS.get(Path(weights).suffix.lower(), _ORBAX) if weights else None
        own = _requirements("jaxprof", agent)
        roots = [own[name] for name in (*_MEASURING_NEEDS, reader) if name]
        left_out = set(_JAX_AND_ITS_DEPENDENCIES)
        if reader != _ORBAX:
            left_out |= _FOR_CHECKPOINTS
        names = ["jax", *_lacking(roots, agent, left_out, {})]
        on_host = agent.ask("versions", dict[str, str], names=names)
        for name in ("jax", "flax"):
            check_version(agent, name, on_host.get(name))
        lacking = _lacking(roots, agent, left_out, on_host)
        return cls(agent, {x: _version_to_send(x, agent, on_host["jax"]) for x in lacking})

    def install(self, report: Report) -> list[str]:
        """Returns the names of their folders on the host. Nothing is sent a second time."""
        names = [self._install_jaxprof(report)]
        if self.missing:
            names.append(self._install_missing(report))
        return names

    def _install_jaxprof(self, report: Report) -> str:
        sources = _own_files()
        code = (x for path, file in sources.items() for x in (path.encode(), file.read_bytes()))
        name = f"jaxprof-{_digest(code)}"
        if not self.agent.ask("has_runtime", bool, name=name):
            report("Sending jaxprof")
            with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
                unpack(self.agent, name, [_zip(Path(folder, name), sources)], report)
        return name

    def _install_missing(self, report: Report) -> str:
        host = self.agent.platform
        pins = [f"{package}=={version}" for package, version in sorted(self.missing.items())]
        name = f"packages-{_digest(x.encode() for x in (host.python, host.machine, *pins))}"
        if not self.agent.ask("has_runtime", bool, name=name):
            report("Sending packages")
            with tempfile.TemporaryDirectory(prefix="jaxprof-") as folder:
                archives = [x for each in self.missing for x in self._archives(each, folder)]
                unpack(self.agent, name, archives, report)
        return name

    def _archives(self, name: str, folder: str) -> list[Path]:
        """The copy that is installed here if the host can use it, or else a wheel for the host."""
        installed, host = metadata.distribution(name), self.agent.platform
        files = {
            file.as_posix(): Path(str(file.locate()))
            for file in installed.files or ()
            if file.suffix != ".pyc" and ".." not in file.parts
        }
        suffixes = {path.suffix for path in files.values()}
        has_binaries = not suffixes.isdisjoint(_BINARY_SUFFIXES)
        is_editable = any("__editable__" in path for path in files)
        is_whole = (has_binaries or ".py" in suffixes) and not is_editable
        runs_on_host = not has_binaries or _can_run_our_binaries(host)
        if installed.version == self.missing[name] and is_whole and runs_on_host:
            return [_zip(Path(folder, name), files)]
        if has_binaries and not host.glibc:
            cause = (
                f"{self.agent.target.label} lacks {name}, and jaxprof can send packages only to "
                "Linux hosts."
            )
            raise RequestError(cause, f"There, run: pip install {name}")
        return Wheels(
            package=name,
            requirements=(f"{name}=={self.missing[name]}",),
            machine=host.machine,
            python=version_of(host.python),
            glibc_minor=version_of(host.glibc)[1],
        ).download()


def _can_run_our_binaries(host: Platform) -> bool:
    return (
        host.machine == platform.machine()
        and version_of(host.python) == version_of(platform.python_version())
        and (0, 0) < version_of(platform.libc_ver()[1]) <= version_of(host.glibc)
    )


def _version_to_send(name: str, agent: Agent, jax_on_host: str) -> str:
    """This machine's version if that suits the host's JAX. Raises RequestError if none is known."""
    installed = metadata.version(name)
    needed_jax = _requirements(name, agent).get("jax")
    suits = needed_jax is None or _meets(jax_on_host, needed_jax.specifier)
    if name == "flax":
        release = Version(jax_on_host).base_version  # A nightly build counts as its release.
        choice = next(x for x in _FLAX_CHOICES if _meets(release, SpecifierSet(x.jax)))
        works = suits and _meets(installed, SpecifierSet(choice.working))
        return installed if works else choice.download
    if not suits:
        raise RequestError(
            f"{agent.target.label} lacks {name}. The version on this machine needs {needed_jax}, "
            f"and the host has jax {jax_on_host:.40}.",
            f'There, run: pip install {name} "jax=={jax_on_host:.40}"',
        )
    return installed


def check_python(agent: Agent) -> None:
    if version_of(agent.platform.python) < _OLDEST_PYTHON:
        raise RequestError(
            f"{agent.target.label} has Python {agent.platform.python}, and --on needs 3.11 or "
            "newer.",
            "Name a newer one that has JAX, as in --remote-python ~/venv/bin/python.",
        )


def check_version(agent: Agent, name: str, version: str | None) -> None:
    where, wanted = agent.target.label, _requirements("jaxprof", agent)[name]
    if version is None and name == "jax":
        raise RequestError(
            f"The Python {agent.platform.python} on {where} has no JAX.",
            "Name one that has it, as in --remote-python ~/venv/bin/python. Or install it there: "
            'pip install "jax[cuda13]"',
        )
    if version is not None and not _meets(version, wanted.specifier):
        raise RequestError(
            f"{where} has {name} {version:.40}, and jaxprof needs {wanted}.",
            f'There, run: pip install --upgrade "{wanted}". Or name another Python with '
            "--remote-python.",
        )


def _meets(version: str, wanted: SpecifierSet) -> bool:
    try:
        return wanted.contains(version, prereleases=True)
    except InvalidVersion:
        return False


def _requirements(name: str, agent: Agent) -> dict[str, Requirement]:
    """The requirements of a package that is installed here, as they apply on the host."""
    there = agent.platform
    system = {"sys_platform": "linux", "platform_system": "Linux"} if there.glibc else {}
    python = {"python_version": "{}.{}".format(*version_of(there.python))}
    facts = system | python | {"platform_machine": there.machine, "extra": ""}
    found = map(Requirement, metadata.requires(name) or ())
    return {canonicalize_name(x.name): x for x in found if not x.marker or x.marker.evaluate(facts)}


def _lacking(
    roots: Iterable[Requirement], agent: Agent, left_out: set[str], on_host: Mapping[str, str]
) -> list[str]:
    """The roots and their dependencies that are installed here, and that the host lacks."""
    found: list[str] = []
    waiting = list(roots)
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        is_on_host = name in on_host and _meets(on_host[name], wanted.specifier)
        if is_on_host or name in left_out or name in found:
            continue
        if any(metadata.distributions(name=name)):
            found.append(name)
            waiting += _requirements(name, agent).values()
    return found


def _own_files() -> dict[str, Path]:
    """jaxprof's sources, by installed path. In a checkout, edge/ and models/ lie apart."""
    found = {}
    for package in ("jaxprof", "jaxprof.edge", "jaxprof.models"):
        folder = Path(str(importlib.resources.files(package)))
        for file in folder.rglob("*.py"):
            found[f"{package.replace('.', '/')}/{file.relative_to(folder).as_posix()}"] = file
    return dict(sorted(found.items()))


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"\0".join(parts)).hexdigest()[:16]


def _zip(archive: Path, files: Mapping[str, Path]) -> Path:
    with zipfile.ZipFile(
        archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1, strict_timestamps=False
    ) as packed:
        for name, file in files.items():
            if file.is_file():
                packed.write(file, name)
    return archive
