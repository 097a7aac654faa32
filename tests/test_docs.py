"""The docs' commands run, and their links lead somewhere."""

import re
import shlex
import subprocess
import sys

import jax
import pytest
import typer
from support.commands import NET, jaxprof_process, write
from support.commands import jaxprof as command
from support.samples import ROOT

from jaxprof.cli.commands import app
from jaxprof.reports import tuning
from jaxprof.reports.comparison import formats as comparison_formats
from jaxprof.reports.exports import csv_format
from jaxprof.rewriting.registry import all_rules
from jaxprof.sources.catalog import BUILT_INS

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands_of(page):
    text = page.read_text().replace("\\\n", " ")
    lines = re.findall(r"^\$ ((?:jaxprof|python) .+)", text, re.M)
    return [shlex.split(line, comments=True) for line in lines]


def quick(words):
    """A small network stands in for the built-in ones, and this machine for a board or a GPU."""
    # tests/remote has servers and clusters, and tests/tuning has searches with limits.
    is_elsewhere = "--on" in words or (words[0] == "tune" and words[2:])
    is_for_a_host = words[0] in ("view", "clean", "doctor") and words != ["doctor"]
    is_of_a_script = "--script" in words  # tests/job takes scripts' steps.
    if is_elsewhere or is_for_a_host or is_of_a_script:
        end = words.index("--") if "--" in words else len(words)
        return [*words[:end], "--help"]
    if words[0] == "run":
        return ["run", "--steps=1", "--skip=1", *words[1:]]
    stand_ins = dict.fromkeys(BUILT_INS, "net.py:Net --input 1x32x32x3") | {"gpu": "cpu"}
    stand_ins["cpu,gpu"] = "cpu"
    text = " ".join(stand_ins.get(word, word) for word in words)
    text = re.sub(
        r"(--data-parallel (1,)?)\S*", r"\g<1>2", re.sub(r"(--cpu-devices) \d+", r"\1 2", text)
    )
    text = re.sub(r"ssh://\S+", "tflite", text)
    batch = "--batch 2" if "--data-parallel" in words else "--batch 1,2"
    text = re.sub(r"--batch [\d,.]+", batch, re.sub(r"\b(\d{3,4})(?=[x, ]|$)", "16", text))
    text += " --time=1s" * (words[0] == "tune")
    return text.split() + ["--runs=1", "--warmup=0"] * (words[0] in ("layers", "tune"))


@pytest.mark.one_python
@pytest.mark.parametrize("page", list(filter(commands_of, PAGES)), ids=lambda page: page.name)
def test_a_pages_commands_run_in_order_on_the_files_that_it_gives(page):
    write("net.py", NET)
    write("train.py", "import jax\nfor _ in range(4): jax.jit(jax.numpy.tanh)(jax.numpy.ones(4))")
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page.read_text(), re.S):
        write(name, code)
    for program, *words in commands_of(page):
        if program == "python":
            subprocess.run([sys.executable, *words], check=True)
            continue
        if "--cpu-devices" not in words or jax.default_backend() == "cpu":
            done = (jaxprof_process if words[0] == "run" else command)(*quick(words))
            assert done.code == 0 or (done.code == 1 and words[0] == "compare"), (words, done.err)


def test_the_first_model_gives_the_table_that_is_shown():
    text = (ROOT / "docs/getting-started.md").read_text()
    write("net.py", re.search(r"```python\n(.*?)```", text, re.S)[1])
    words, table = re.search(r"\$ jaxprof (summary .+?)\n\.\.\.\n(.*?)```", text, re.S).groups()
    assert command(*words.split()).out.endswith(table)


def test_the_reference_names_every_flag_and_csv_column():
    named = set(re.findall(r"[\w-]+", (ROOT / "docs/reference.md").read_text()))
    commands = typer.main.get_command(app).commands.values()
    shown = [p for each in commands for p in each.params if not getattr(p, "hidden", False)]
    flags = {flag for parameter in shown for flag in parameter.opts if flag[0] == "-"}
    columns = *csv_format.COLUMNS, *comparison_formats.COLUMNS, *tuning.COLUMNS
    assert {*flags, *columns} - named == set()


def test_the_list_of_rules_is_whole():
    table = (ROOT / "docs/tuning.md").read_text().split("## The rules")[1].split("## ")[0]
    listed = {
        name for x in re.findall(r"^\|[^|]*\|([^|]*)", table, re.M) for name in x.split("`")[1::2]
    }
    assert listed == {"prepared_weights", *(rule.name for rule in all_rules())}


def test_the_architecture_names_only_files_and_folders_that_exist():
    folders = "jaxprof", "edge", "models", "tests", "benchmarks"
    paths = [f"/{file.relative_to(ROOT)}" for x in folders for file in (ROOT / x).rglob("*.py")]
    named = set(re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text()))
    examples = {"statistics.py", "models/NAME.py"}
    assert {x for x in named - examples if not any(f"/{x}" in path for path in paths)} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_to_a_file_and_a_heading(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.M)
            assert anchor in {re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings}
