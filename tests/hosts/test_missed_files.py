"""What a model looks for on a host, against what this machine has. A folder stands for the host."""

import json
import os
import runpy
import shutil
import sys
from pathlib import Path
from unittest import mock

import pytest
from support.commands import write

from jaxprof.errors import RequestError
from jaxprof.hosts.missed_files import check_report
from jaxprof.sources.files.lookups import ROOT_VARIABLE, journal_in, noting_lookups
from jaxprof.sources.files.upload import files_of
from jaxprof.sources.model_spec import ModelSpec

START = """
import configparser, contextlib, glob, importlib, os, shutil, sys
from pathlib import Path
name = "configs/" + "base" + os.extsep + "ini"
"""


@pytest.fixture(autouse=True)
def project(in_scratch_folder, monkeypatch):
    for name in ("configs/base.ini", "lib/sizes_here.py", "out/log", "notes.md", ".env"):
        write(f"pro[j]ect/{name}", "")
    monkeypatch.chdir("pro[j]ect")


def refusal(code, *extra):
    """Builds the model in a copy of the files that are sent."""
    write("net.py", START + code)
    here, root = Path.cwd(), str(Path.cwd().with_name("host"))
    files = files_of(ModelSpec("net.py:net"), extra)
    shutil.rmtree(root, ignore_errors=True)
    for path in sorted(files.copied):
        copy = Path(f"{root}{path}")
        copy.mkdir() if path.is_dir() else shutil.copy(path, copy)
    os.chdir(f"{root}{here}")
    with (
        mock.patch.dict(os.environ, {ROOT_VARIABLE: root}),
        mock.patch.multiple(sys, path=list(sys.path), path_importer_cache={}),
        noting_lookups("net.py:net"),
    ):
        runpy.run_path(f"{root}{here}/net.py")
    os.chdir(here)
    try:
        assert check_report({"lookups": json.loads(journal_in(root).read_text())}, files, "box")
    except RequestError as error:
        return f"{error.cause} {error.fix}"
    return None


@pytest.mark.parametrize(
    "code",
    [
        "configparser.ConfigParser().read(name)",
        "os.path.exists(name)",
        "os.access(name, os.R_OK)",
        "(Path(__file__).parent / name).is_file()",
        "glob.glob('configs/*.ini')",
        "glob.glob(glob.escape(os.getcwd()) + '/**/*.ini', recursive=True)",
        "list(Path().rglob('*.ini'))",
        "list(Path('configs').glob('base' + '.ini'))",
        "list(os.walk('configs'))",
        "os.makedirs('configs', exist_ok=True), os.listdir('configs')",
        "with contextlib.suppress(OSError): os.listdir('configs')",
        "if not os.path.exists(name):\n os.mkdir('configs'), Path(name).touch()\nopen(name)",
    ],
)
def test_each_way_to_look_for_a_file_is_seen(code):
    said = refusal(code)
    assert "only on this machine: configs" in said and "--send configs" in said
    assert refusal(code, "host:configs") is None
    if "mkdir" not in code:
        assert refusal(code, "configs") is None


def test_an_optional_module_and_a_file_that_was_held_back_are_named():
    imports = "sys.path.append('lib')\nwith contextlib.suppress(ImportError): import sizes_here"
    assert "Add --send lib/sizes_here.py." in refusal(imports)
    assert ": .env (hidden). Add --send .env." in refusal("os.path.exists('.env')")


def test_an_absolute_path_into_the_project_must_be_on_the_host_itself():
    # The file is away for just as long as the model looks.
    hides = f"os.system('cd \"{Path.cwd()}\"; mv {{}} {{}}')\n"
    looks = f"os.path.exists('{Path.cwd()}/' + name)\n"
    assert refusal(looks) is None
    said = refusal(hides.format("configs", "away") + looks + hides.format("away", "configs"))
    assert "copy configs/base.ini there" in said


def test_what_the_model_only_writes_or_would_not_find_here_either_is_not_missed():
    code = """
os.path.exists("absent.json"), glob.glob("*.ckpt"), list(Path().glob("**/*.npz"))
Path(name).resolve()
if not os.path.isdir("out"):
    os.makedirs("out")
if not os.path.exists("out/log"):
    open("out/log", "a").close()
os.symlink("net.py", "link")
shutil.copy2("link", "copy", follow_symlinks=False)
with contextlib.suppress(ImportError):
    import configs
"""
    stat = os.stat
    assert refusal(code) is None and os.stat is stat
