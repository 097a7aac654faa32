"""Imports point one way, and shared code names no back end."""

import ast
import re

import pytest
from support.samples import ROOT

# A module imports only from those before its own.
ORDER = (
    *("version", "errors", "interrupts", "streams", "whole_files", "cache_folder", "protos"),
    *(
        "own_imports",
        "after_import",
        "agent_code",
        "free_memory",
        "code_owner",
        "turns",
        "in_revision",
    ),
    *("results", "analysis", "comparing", "reports", "attribution"),
    *(
        "importers",
        "rewriting",
        "graph",
        "sources",
        "data",
        "options",
        "hosts",
        "workers",
        "request",
        "backends",
    ),
    *("runner", "largest", "job", "tuning", "against", "converting"),
    *("api", "cli", "__init__", "__main__"),
)
# The one exception serves the results' public `render` methods, and imports when they are called.
RENDERING = "results/rendering.py"
# These do not name a later module even as a type.
STRICT = ("results", "analysis", "comparing")


def is_for_types(node):
    return isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"


def imported_by(tree, is_lazy_too, is_for_types_too=False):
    blocks = [node for node in tree.body if is_for_types_too or not is_for_types(node)]
    nodes = [inner for node in blocks for inner in ast.walk(node)] if is_lazy_too else blocks
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_no_module_imports_from_a_later_one():
    backwards = []
    for file in (ROOT / "jaxprof").rglob("*.py"):
        name = file.relative_to(ROOT / "jaxprof").as_posix()
        part = name.partition("/")[0].removesuffix(".py")
        tree, own = ast.parse(file.read_text()), ORDER.index(part)
        for module in imported_by(tree, name != RENDERING, is_for_types_too=part in STRICT):
            package, _, rest = module.partition(".")
            if package == "jaxprof" and ORDER.index(rest.partition(".")[0] or "__init__") > own:
                backwards.append(f"{name} imports {module}")
    assert backwards == []


def test_the_networks_and_the_agent_import_nothing_of_jaxprof():
    for file in (*(ROOT / "models").glob("*.py"), *(ROOT / "edge").glob("*.py")):
        modules = imported_by(ast.parse(file.read_text()), True)
        assert not [name for name in modules if name.startswith("jaxprof")], file


@pytest.mark.parametrize("folder", ["runner", "reports", "analysis", "comparing", "hosts"])
def test_shared_code_does_not_ask_which_back_end_it_was(folder):
    asking = []
    for file in (ROOT / "jaxprof" / folder).rglob("*.py"):
        tree = ast.parse(file.read_text())
        own = ("jaxprof.backends.xla", "jaxprof.backends.tflite")
        asking += [(file.name, name) for name in imported_by(tree, True) if name.startswith(own)]
        for node in ast.walk(tree):
            is_question = isinstance(node, ast.Compare | ast.MatchValue)
            names_one = is_question and re.search("'(xla|tflite)'", ast.unparse(node))
            # That module describes the file that a case was loaded from, whatever ran it.
            may_read = file.name == "deployment_facts.py"
            if names_one or (getattr(node, "attr", None) == "deployment" and not may_read):
                asking.append((file.name, node.lineno))
    assert asking == []
