"""Every `--help` ends with examples that can be copied from a narrow terminal."""

import shlex

import pytest
import typer
from support.commands import in_terminal, jaxprof, plain

from jaxprof.cli.commands import app

COMMANDS = typer.main.get_command(app).commands


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_the_examples_fit_a_line_each_and_parse(name, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    shown = plain(jaxprof(*name.split(), "--help").out)
    assert max(map(len, shown.splitlines())) == 80
    lines = shown.partition("Examples:")[2].splitlines()
    examples = list(filter(None, map(shlex.split, lines)))
    assert examples
    for program, command, *arguments in examples:
        assert program == "jaxprof" and command == (name or command)
        COMMANDS[command].make_context(command, arguments)  # It raises, and runs nothing.


def test_no_help_text_is_taken_for_markup():
    code, drawn = in_terminal("layers", "--help", columns=80)
    written = {word for each in COMMANDS["layers"].params for word in each.help.split()}
    assert code == 0 and written <= set(plain(drawn).split())
