"""Copies a git revision to a temporary folder. The repository is only read."""

import os
import stat
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from jaxprof.errors import RequestError

# With these, reading a tree into an index of our own runs no hook, and writes nothing to `.git`.
_SETTINGS = (
    *("core.hooksPath=/dev/null", "core.fsmonitor=false", "core.splitIndex=false"),
    *("core.sparseCheckout=false", "index.sparse=false", "submodule.recurse=false"),
)
_SUBMODULE_MODE = "160000"
_ROOT = "tree"  # the folder that stands for / in a copy
_FOR_OTHERS = stat.S_IRWXG | stat.S_IRWXO


@dataclass(frozen=True)
class Revision:
    name: str  # as the user gave it
    commit: str
    tree: Path  # the root of the working tree

    @property
    def label(self) -> str:
        short = self.commit[:7]
        return short if self.commit.startswith(self.name) else f"{self.name} ({short})"


def find_revision(name: str) -> Revision:
    try:
        tree = Path(_git(Path.cwd(), "rev-parse", "--show-toplevel").rstrip("\n")).resolve()
    except FileNotFoundError:
        raise RequestError("--against needs git, which is not on PATH.", "Install it.") from None
    except subprocess.CalledProcessError as error:
        cause = f"--against needs a git repository in this folder. {_words_of(error)}"
        raise RequestError(cause, "Run the command in the model's repository.") from None
    with suppress(subprocess.CalledProcessError):
        commit = _git(tree, "rev-parse", "--verify", "--end-of-options", f"{name}^{{commit}}")
        return Revision(name, commit.strip(), tree)
    raise _unknown(name, tree)


def _unknown(name: str, tree: Path) -> RequestError:
    if _git(tree, "for-each-ref", f"refs/remotes/origin/{name}"):
        return RequestError(f"There is no local branch '{name}'.", f"Use --against origin/{name}.")
    if _git(tree, "rev-parse", "--is-shallow-repository").strip() != "true":
        return RequestError(
            f"git knows no revision '{name}'.",
            "Give a branch, a tag or a commit, as in --against main or --against HEAD.",
        )
    wanted = name.removeprefix("origin/")
    fix = f"Run `git fetch --depth=1 origin {wanted}`, and then give --against FETCH_HEAD."
    if any(mark in name for mark in "~^"):
        fix = "Run `git fetch --unshallow`."
    return RequestError(f"This clone is shallow, and lacks '{name}'.", fix)


def copy_revision(revision: Revision, folder: Path) -> Path:
    """Returns the copy's root. What lies beside the repository lies beside the copy too."""
    copy = path_in_copy(folder, revision.tree)
    try:
        _copy_commit(revision.tree, revision.commit, copy, folder / "index")
    except subprocess.CalledProcessError as error:
        cause = f"git could not copy the files of {revision.name}. {_words_of(error)}"
        raise RequestError(cause, "Check that `git checkout` works for it.") from None
    for original, own in zip(revision.tree.parents, copy.parents, strict=False):
        with suppress(OSError):
            for each in original.iterdir():
                if not os.path.lexists(own / each.name):
                    (own / each.name).symlink_to(each)
    return copy


def path_in_copy(folder: Path, path: Path) -> Path:
    return folder.joinpath(_ROOT, *path.parts[1:])


def original_path(folder: Path, path: Path) -> Path:
    """What a path of the copy in `folder` stands for. Any other path stays as it is."""
    root = folder / _ROOT
    return Path(os.sep, path.relative_to(root)) if path.is_relative_to(root) else path


def copy_permissions(tree: Path, copy: Path) -> None:
    """git does not know who may read a file, and a private file must not be sent to a host.

    So data that only the revision has counts as private. Such a module may have been renamed, and
    is as private as any module that only the working tree has.
    """
    listed = _git(tree, "ls-files", "--cached", "--others", "--exclude-standard", "-z", "*.py")
    of_new_modules = stat.S_IRGRP | stat.S_IROTH
    for name in filter(None, listed.split("\0")):
        is_in_revision = (copy / name).exists() and (copy / name).resolve().is_relative_to(copy)
        if not is_in_revision and (tree / name).exists():
            of_new_modules &= (tree / name).stat().st_mode
    for parent, folders, files in os.walk(copy):
        for path in (Path(parent, name) for name in (*folders, *files)):
            if path.is_symlink():
                continue
            try:
                others = (tree / path.relative_to(copy)).stat().st_mode & _FOR_OTHERS
            except OSError:  # Only the revision has it.
                of_file = of_new_modules if path.suffix == ".py" else 0
                others = stat.S_IRGRP | stat.S_IROTH if path.is_dir() else of_file
            path.chmod(path.stat().st_mode & stat.S_IRWXU | others)


def _copy_commit(tree: Path, commit: str, copy: Path, index: Path) -> None:
    """`git archive` would leave out the files that `.gitattributes` keeps from releases."""
    copy.mkdir(parents=True, exist_ok=True)
    _git(tree, "read-tree", commit, index=index)
    _git(tree, "checkout-index", "--all", f"--prefix={copy}{os.sep}", index=index)
    index.unlink()
    for path, its_commit in _submodules(tree, commit):
        if (tree / path / ".git").exists():
            _copy_commit(tree / path, its_commit, copy / path, index)
    for path in filter(None, _git(tree, "ls-files", "--others", "--directory", "-z").split("\0")):
        if (copy / path).parent.resolve().is_relative_to(copy):
            _link(tree / path, copy / path)


def _submodules(tree: Path, commit: str) -> Iterator[tuple[str, str]]:
    for entry in _git(tree, "ls-tree", "-r", "-z", commit).split("\0"):
        if entry.startswith(_SUBMODULE_MODE):
            facts, _, path = entry.partition("\t")
            yield path, facts.split()[2]


def _link(original: Path, link: Path) -> None:
    """The revision's own files come first, and it shares no bytecode."""
    if original.name == "__pycache__":
        return
    if not os.path.lexists(link):
        with suppress(NotADirectoryError, FileExistsError):  # The revision has a file on the way.
            link.parent.mkdir(parents=True, exist_ok=True)
            # A relative link, such as one to the current config, must lead into the copy.
            link.symlink_to(original.readlink() if original.is_symlink() else original)
    elif original.is_dir() and link.is_dir() and not link.is_symlink():
        for each in original.iterdir():
            _link(each, link / each.name)


def _git(folder: Path, *arguments: str, index: Path | None = None) -> str:
    environment = os.environ | {"GIT_OPTIONAL_LOCKS": "0"}
    if index:
        environment["GIT_INDEX_FILE"] = str(index)
    settings = [word for setting in _SETTINGS for word in ("-c", setting)]
    done = subprocess.run(
        ["git", *settings, *arguments], cwd=folder, env=environment, capture_output=True, check=True
    )
    return os.fsdecode(done.stdout)


def _words_of(error: subprocess.CalledProcessError) -> str:
    first = os.fsdecode(error.stderr).strip().partition("\n")[0]
    return f"git says: {first.removeprefix('fatal: ')}"
