"""The diffs of `tune` apply with the real tools, and change no other byte of the file."""

import ast
import json
import os
import subprocess
from pathlib import Path

import pytest
from support.runs import small_run

from jaxprof.results.search import Candidate
from jaxprof.results.tuning import FASTER, Tuning
from jaxprof.tuning.diffs import diff_of
from jaxprof.tuning.source_code import JAX, SourceSite, read_source, span_of

BEFORE = "from flax import nnx\ndef f(é):  # ü\n    return 'é' and g(é)\n"
AFTER = "from flax import nnx\nimport jax\ndef f(é):  # ü\n    return 'é' and jax.f(g(é))\n"
STORED = {
    "plain": str.encode,
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "no final newline": lambda text: text.rstrip().encode(),
    "crlf, no final newline": lambda text: text.rstrip().replace("\n", "\r\n").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "latin-1": lambda text: f"# coding: latin-1\n{text}".encode("latin-1"),
    "form feed": lambda text: text.replace("# ", "# \f\\n\u200d").encode(),
}
TOOLS = ["git apply", "patch -p1", "patch -p0"]


def stored(path, content):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_bytes(content)
    return Path(path).absolute()


def diff_for(file):
    """Wraps the last call of the file."""
    source = read_source(str(file))
    call = [node for node in source.parents if isinstance(node, ast.Call)][-1]
    return diff_of(SourceSite(source, span_of(call)).wrap("jax.f(", ")", JAX))


def result_with(patch, folder):
    best = Candidate("wrap", "test", FASTER, speedup=2.0, patch=patch, patch_folder=folder)
    figures = [best], best, None, True, 1.0, 0.0, 1, 0.1, None, False, [], [], False
    return Tuning(*figures, original=small_run(), tuned=None)


def apply(tool, patch, folder="."):
    content = patch.encode("utf-8", "surrogateescape")
    subprocess.run(tool.split(), input=content, cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("kind", STORED)
def test_the_file_keeps_its_encoding_and_line_endings(kind, tool):
    file = stored("net.py", STORED[kind](BEFORE))
    apply(tool, json.loads(result_with(*diff_for(file)).render("json"))["best"]["patch"])
    assert file.read_bytes() == STORED[kind](AFTER)


@pytest.mark.parametrize("kind", STORED)
def test_what_is_copied_from_the_printed_table_applies(kind):
    file = stored("my net.py", STORED[kind](BEFORE))
    result = result_with(*diff_for(file))
    assert result.render("html").encode() and result.render("md").encode()
    copied = result.render().replace("\r", "").encode().decode()
    if "printf" in copied:
        subprocess.run(["sh", "-c", copied[copied.index("printf") :]], check=True)
    else:
        apply("git apply", copied[copied.index("--- ") :])
    assert file.read_bytes() == STORED[kind](AFTER)


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize(
    ("path", "expected_folder"),
    [
        ("my models/réseau 1.py", "."),
        ('odd "name"\t.py', "."),
        ("../library/net.py", "../library"),
        ("link/net.py", "../library"),
    ],
)
def test_any_path_works_from_a_subfolder_of_a_repository(path, expected_folder, tool):
    subprocess.run(["git", "init", "--quiet"], check=True)
    for name in ("library", "experiments"):
        Path(name).mkdir()
    os.chdir("experiments")
    Path("link").symlink_to("../library")
    file = stored(path, BEFORE.encode())
    patch, folder = diff_for(file)
    apply(tool, patch, folder)
    assert file.read_text() == AFTER and folder == expected_folder
    assert (f"in {folder}:" in result_with(patch, folder).render()) == (folder != ".")


@pytest.mark.parametrize("imports", ["import flax\n", ""])
def test_an_import_is_added_after_the_variables_that_jax_reads(imports):
    start = f"import os\nos.environ['JAX_ENABLE_X64'] = '1'\n{imports}"
    file = stored("net.py", f"{start}@cache\ndef f(x):\n    return g(x)\n".encode())
    apply("git apply", diff_for(file)[0])
    assert file.read_text().startswith(f"{start}import jax\n@cache\n")
