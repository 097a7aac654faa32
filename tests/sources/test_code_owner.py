"""Whose code a file is."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import ModuleType

import pytest

from jaxprof import code_owner
from jaxprof.code_owner import Owner, installed_package, is_model_code, owner_of

PYTHON = Path(os.__file__).parent
VENV = "/home/me/project/.venv/lib/python3.11/site-packages"


@pytest.mark.parametrize(
    ("path", "owner"),
    [
        (json.__file__, Owner.PYTHON),
        ("<frozen importlib._bootstrap>", Owner.PYTHON),
        ("<string>", Owner.PYTHON),
        ("<@beartype(model.apply) at 0x7f>", Owner.PYTHON),
        (code_owner.__file__, Owner.JAXPROF),
        (f"{VENV}/keras/src/layers/layer.py", Owner.LIBRARY),
        (f"{VENV}/numpy/_core/fromnumeric.py", Owner.LIBRARY),
        (f"{VENV}/tree/__init__.py", Owner.LIBRARY),
        (f"{VENV}/jax", Owner.LIBRARY),
        ("/usr/lib/python3/dist-packages/scipy/signal.py", Owner.LIBRARY),
        (f"{VENV}/keras_hub/models.py", Owner.INSTALLED),
        (f"{VENV}/transformers/numpy/utils.py", Owner.INSTALLED),
        (f"{VENV}/six.py", Owner.INSTALLED),
        ("lib/site-packages/installed.py", Owner.INSTALLED),
        (PYTHON / "site-packages/flax/core.py", Owner.LIBRARY),
        (PYTHON / "venv/lib/python3.11/site-packages/zoo/net.py", Owner.INSTALLED),
        (f"{PYTHON}-experiments/train.py", Owner.USER),
        ("/home/me/project/train.py", Owner.USER),
        ("/home/me/project/.venv/src/editable/net.py", Owner.USER),
        ("/home/me/project/jax/net.py", Owner.USER),
        ("/home/me/my-site-packages/net.py", Owner.USER),
        ("<stdin>", Owner.USER),
    ],
    ids=str,
)
def test_the_owner_of_a_path(path, owner):
    assert owner_of(path) is owner


@pytest.mark.parametrize(
    ("module", "owner", "may_hold_a_model"),
    [
        ("keras", Owner.LIBRARY, False),
        ("numpy", Owner.LIBRARY, False),
        ("pytest", Owner.INSTALLED, True),
        ("jaxprof.edge.worker", Owner.JAXPROF, False),
        ("jaxprof.models.gpt", Owner.BUILT_IN_MODEL, True),
    ],
)
def test_the_owner_of_a_real_module(module, owner, may_hold_a_model):
    file = importlib.util.find_spec(module).origin
    assert (owner_of(file), is_model_code(file)) == (owner, may_hold_a_model)


@pytest.mark.parametrize(
    ("name", "file", "owner"),
    [
        ("keras", "/src/keras/__init__.py", Owner.LIBRARY),
        ("orbax.checkpoint", "/src/orbax/checkpoint/__init__.py", Owner.LIBRARY),
        ("keras", "/src/keras.py", Owner.USER),
        ("tree", "/src/tree/__init__.py", Owner.USER),
        ("zoo", "/src/zoo/__init__.py", Owner.USER),
    ],
)
def test_an_editable_install_is_the_users_unless_it_is_a_library(monkeypatch, name, file, owner):
    module = ModuleType(name)
    module.__file__ = file
    monkeypatch.setitem(sys.modules, name, module)
    assert owner_of(Path(file).with_name("layers.py")) is owner
    assert owner_of("/src/train.py") is Owner.USER


def test_the_package_that_holds_a_path():
    paths = f"{VENV}/zoo/nets/big.py", VENV, "/home/me/zoo/big.py"
    assert [installed_package(path) for path in paths] == ["zoo", "", None]


def test_the_built_in_models_of_a_wheel_and_no_import_but_the_cheapest(tmp_path):
    package = tmp_path / "site-packages/jaxprof"
    (package / "models").mkdir(parents=True)
    shutil.copy(code_owner.__file__, package)
    script = (
        "import enum, os, sys; before = set(sys.modules)\n"
        "from jaxprof.code_owner import owner_of\n"
        "print(*sorted(set(sys.modules) - before), *(owner_of(x).name for x in sys.argv[1:]))"
    )
    files = package / "models/gpt.py", package / "api.py", package.parent / "models/net.py"
    command = [sys.executable, "-S", "-c", script, *files]
    printed = subprocess.check_output(command, cwd=package.parent, text=True)
    assert printed == "jaxprof jaxprof.code_owner BUILT_IN_MODEL JAXPROF INSTALLED\n"
