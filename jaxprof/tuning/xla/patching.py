"""Makes the functions of a running program behave as their edited source would. No file changes."""

import ast
import gc
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FunctionType
from typing import Any

from jaxprof.tuning.source_code import Edit, SourceFile, apply_edits, group_by_file, missing_imports


@contextmanager
def patch_functions(edits: Iterable[Edit]) -> Iterator[None]:
    """Applies the edits for the length of a block.

    What ran when a module was imported, such as a decorator, stays as it is.
    """
    files = group_by_file(edits)
    paths = {source.path for source in files}
    functions = _functions_in(paths) if files else []
    with ExitStack() as restore:
        for source, own in files.items():
            names: dict[str, Any] = {}
            exec("\n".join(missing_imports(source, own)), {}, names)
            flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT  # as in a notebook
            text = apply_edits(source, own)
            module = compile(text, source.path, "exec", flags, dont_inherit=True)
            codes = list(_nested_codes(module))
            for function in (x for x in functions if x.__code__.co_filename == source.path):
                if new := _counterpart(function.__code__, codes, source, own):
                    restore.callback(setattr, function, "__code__", function.__code__)
                    function.__code__ = new
                for name in names.keys() - function.__globals__.keys():
                    restore.callback(function.__globals__.pop, name)
                    function.__globals__[name] = names[name]
        yield


def _functions_in(paths: set[str]) -> list[FunctionType]:
    was_frozen = gc.get_freeze_count()  # `gc.freeze()` would hide the functions.
    gc.unfreeze()
    found = [
        x for x in gc.get_objects() if type(x) is FunctionType and x.__code__.co_filename in paths
    ]
    if was_frozen:
        gc.freeze()
    return found


def _nested_codes(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_codes(constant)


def _counterpart(
    old: CodeType, codes: Sequence[CodeType], source: SourceFile, edits: Sequence[Edit]
) -> CodeType | None:
    """Of the edited file's code objects, the one that takes the place of `old`."""

    def identity(code: CodeType) -> tuple[object, ...]:
        return code.co_qualname, code.co_varnames[: code.co_argcount], code.co_freevars

    line = old.co_firstlineno + sum(
        edit.text.count("\n") - source.text.count("\n", edit.start, edit.end)
        for edit in edits
        if source.text.count("\n", 0, edit.end) + 1 < old.co_firstlineno
    )
    same = [x for x in codes if x.co_firstlineno == line and identity(x) == identity(old)]
    return same[0] if len(same) == 1 else None
