"""The user's own files that a model's source reaches. The files are parsed, and never run."""

import ast
import importlib.util
import os
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jaxprof.code_owner import is_installed
from jaxprof.results.user_input import expand_user
from jaxprof.sources.catalog import BUILT_INS
from jaxprof.sources.files.option_paths import ON_HOST
from jaxprof.sources.locations import import_folders, is_file, split_name
from jaxprof.sources.model_spec import ModelSpec

# Even a checkout of one of these stays on this machine: each must suit the JAX that it runs with.
_NEVER_SENT = {"jax", "jaxlib", "flax", "equinox", "optax", "orbax", "numpy", "scipy", "jaxprof"}
# A larger file that the source merely names is more likely a data set than a part of the model.
LARGEST_NAMED = 64 * 2**20
_LONGEST_NAME = 300


@dataclass
class Project:
    roots: list[Path]  # the folders that imports start from
    modules: list[Path] = field(default_factory=list)
    data: list[Path] = field(default_factory=list)  # files beside the code that the modules name
    other_data: list[Path] = field(default_factory=list)  # named too, but hidden, large or outside
    model_file: Path | None = None

    def add_model_file(self, file: Path) -> None:
        root = self.roots[0]
        packages = (x for x in file.parents if x != root and x.is_relative_to(root))
        self.model_file = file if file.is_file() else None
        for each in (file, *(package / "__init__.py" for package in packages)):
            self.add_file(each)

    def add_model_module(self, name: str) -> None:
        files = self.files_of_module(name)
        self.model_file = files[-1] if files and files[-1].is_file() else None
        for each in files:
            self.add_file(each)

    def files_of_module(self, name: str) -> list[Path]:
        top, *inner = name.split(".")
        root = next((x for x in self.roots if _modules_at(x, [top])), None) or self._find_root(top)
        return _modules_at(root, [top, *inner]) if root else []

    def add_file(self, file: Path) -> None:
        if file in self.modules or not file.is_file():
            return
        self.modules.append(file)
        try:
            nodes = list(_outside_main(ast.parse(file.read_bytes())))
        except (OSError, SyntaxError, ValueError, RecursionError):
            return  # Importing the file reports the error.
        for node in nodes:
            if isinstance(node, ast.ImportFrom) and node.level:
                package = file.parents[min(node.level, len(file.parents)) - 1]
                for alias in node.names:
                    parts = [*filter(None, (node.module or "").split(".")), alias.name]
                    for found in (package / "__init__.py", *_modules_at(package, parts)):
                        self.add_file(found)
            for name in _imported_by(node):
                for found in self.files_of_module(name):
                    self.add_file(found)
            if text := _path_in(node):
                self._add_data(text, file)

    def _find_root(self, top: str) -> Path | None:
        """The folder that holds a package on PYTHONPATH, or a package installed as editable."""
        if top in _NEVER_SENT or top in sys.stdlib_module_names or not top.isidentifier():
            return None
        with suppress(ImportError, ValueError):
            found = importlib.util.find_spec(top)
            if found is None:
                return None
            for place in filter(None, found.submodule_search_locations or [found.origin or ""]):
                if not is_installed(Path(place)):
                    self.roots.append(Path(place).absolute().parent)
                    return self.roots[-1]
        return None

    def _add_data(self, text: str, module: Path) -> None:
        """A relative path may start from the working folder, the module's, or the one above."""
        other = None
        for folder in (Path.cwd(), *module.parents[:2]):
            file = Path(os.path.normpath(folder / text))
            with suppress(OSError, ValueError):
                if not file.is_file():
                    continue
                if not self._is_beside_the_code(file) or file.stat().st_size > LARGEST_NAMED:
                    other = other or file
                elif file not in self.data:
                    self.data.append(file)
                    return
        if other and other not in self.other_data:
            self.other_data.append(other)

    def _is_beside_the_code(self, file: Path) -> bool:
        inside = (file.relative_to(root) for root in self.roots if file.is_relative_to(root))
        return any(not any(part.startswith(".") for part in each.parts) for each in inside)


def project_of(model: ModelSpec) -> Project:
    """The project is empty for a built-in network, and for an installed or a host's model."""
    target = os.fspath(model.target)
    if target in BUILT_INS or target.startswith(ON_HOST) or model.tflite_file:
        return Project([])
    project, (location, _) = Project([]), split_name(target)
    with suppress(OSError, ValueError, RuntimeError):  # Importing the model reports a bad path.
        project.roots = import_folders(target)
        if is_file(location):
            project.add_model_file(expand_user(location).resolve())
        else:
            project.add_model_module(location)
    return project


def _modules_at(root: Path, parts: Sequence[str]) -> list[Path]:
    """The files that importing a dotted name runs. A namespace package gives its folder."""
    found = []
    for part in parts:
        if not part.isidentifier():
            break
        root = root / part
        choices = (root / "__init__.py", root.with_name(f"{part}.py"), root)
        if not (file := next((each for each in choices if os.path.exists(each)), None)):  # noqa: PTH110
            break
        if file != root or root.is_dir():
            found.append(file)
    return found


def _outside_main(node: ast.AST) -> Iterator[ast.AST]:
    """Every node below this one, except under `if __name__ == "__main__"`."""
    for child in ast.iter_child_nodes(node):
        if not (isinstance(child, ast.If) and ast.unparse(child.test) == "__name__ == '__main__'"):
            yield child
            yield from _outside_main(child)


def _imported_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Import(names):
            return [alias.name for alias in names]
        case ast.ImportFrom(str(module), names, 0):
            return [f"{module}.{alias.name}" for alias in names]
        case ast.Call(
            ast.Attribute(_, "import_module") | ast.Name("import_module"), [ast.Constant(str(name))]
        ):
            return [name]
    return []


def _path_in(node: ast.AST) -> str | None:
    """A text that may be a path, or the texts that are joined into one."""
    match node:
        case ast.Constant(str(text)):
            may_be_path = len(text) <= _LONGEST_NAME and "." in text and text.isprintable()
            return text if may_be_path else None
        case ast.BinOp(left, ast.Div(), ast.Constant(str(name))):
            return _join_path([left], name)
        case ast.Call(
            ast.Attribute(_, "join") | ast.Name("Path"), [*folders, ast.Constant(str(name))]
        ):
            return _join_path(folders, name)
    return None


def _join_path(folders: Sequence[ast.AST], name: str) -> str:
    for folder in reversed(folders):
        if isinstance(folder, ast.Constant) and isinstance(folder.value, str):
            name = f"{folder.value}/{name}"
        elif isinstance(folder, ast.BinOp) and isinstance(folder.op, ast.Div):
            name = _join_path([folder.left, folder.right], name)
    return name
