import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_has_every_module_and_works_outside_the_checkout(tmp_path):
    for folder in ("jaxprof", "models", "edge"):
        shutil.copytree(ROOT / folder, tmp_path / "source" / folder)
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, tmp_path / "source")
    build = "from setuptools.build_meta import build_wheel; build_wheel('../dist')"
    subprocess.run([sys.executable, "-c", build], cwd="source", check=True, capture_output=True)
    (wheel,) = Path("dist").glob("*.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall("site")
        packed = {name for name in archive.namelist() if name.endswith(".py")}

    own = {file.relative_to(ROOT).as_posix() for file in (ROOT / "jaxprof").rglob("*.py")}
    assert packed == own | {
        f"jaxprof/{folder}/{file.name}"
        for folder in ("models", "edge")
        for file in (ROOT / folder).glob("*.py")
    }

    code = (
        "import sys, jaxprof; print(jaxprof.profile('tinyyolo', size=32, runs=1));"
        "print(sys.modules['jaxprof.models.tinyyolo'].__file__)"
    )
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    out = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert "Sum of 24 layers" in out and str(tmp_path / "site") in out
