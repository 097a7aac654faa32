"""However a file is laid out, the edits of `tune` leave valid Python, and their diff applies."""

import ast
import subprocess
from dataclasses import fields
from pathlib import Path
from types import CodeType, SimpleNamespace

from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from jaxprof.analysis.fusion import SlowFusion
from jaxprof.tuning.change import ORIGINAL, Change
from jaxprof.tuning.diffs import diff_of
from jaxprof.tuning.source_code import read_source
from jaxprof.tuning.xla import fusion, precision, remat, scans
from jaxprof.tuning.xla.outline import BlockSite, LayerSite, ScanSite, XlaOutline
from jaxprof.tuning.xla.sites import site_of_instruction

# In these templates, E is an expression, A a call's arguments, ~ a gap between tokens inside
# brackets, ^ a gap outside brackets, and a leading > one level of indentation.
NAMES = ["x", "größe", "self.w", "'é#)'", "3"]
EXPRESSIONS = [
    *("f(~A~)", "nn.Dense(~A~)(~A~)", "(~self~.block(A)~)", "lax.scan(~A~)", "fori_loop(~A~)"),
    *("(~E~)", "(E)@(~E~)", "[~E,~E~]", "(-E)", "(E if(E)else E)", "(~y := E~)", "x[~E:~]"),
]
ARGUMENTS = [
    "",
    "E",
    "E~,",
    "E,~E",
    "(~E~)",
    "*xs,~E",
    "E,~k=E",
    "E,~unroll=E",
    "E,~**kw",
    "E,~k=(~E~)~,",
]
STATEMENTS = [
    *("x =^E", "return^E", "return(x)@E", "x +=^E", "q, k =^E", "x[E] =^E", "s = 'ü';^x = E"),
    *("for block in E:\n>x = E", "for(a, b)in[E]:\n>x = E", "for a, b in E, E: x = E"),
    *("for i in range(E):\n>x = E", "x = f(a for a in g(x))", 'print(f"{f(x)}")'),
]
HEADERS = [
    *("", '"""Größe."""\n', "from __future__ import annotations\n", "import flax\n"),
    *("import jax\n", "from flax import (~nnx~)\n", "import flax; size = (~1~)\n"),
    "a = (~1~); b = lambda x: (~f(x)~)\n",
    "from __future__ import annotations; b = lambda x: f(x)\n",
]
DECORATORS = ["", "@nnx.scan\n", "@partial(~nnx.scan~)\n", "@(~cache~)\n"]
GAPS = ["", " ", "\n", "\n\t ", "  # é (a) ,\n  "]
OUTER_GAPS = [" ", "\t", " \\\n "]
ENCODINGS = {"utf-8": "", "utf-8-sig": "", "latin-1": "# coding: latin-1\n"}


@st.composite
def stored_files(draw):
    def one_of(choices):
        return draw(st.sampled_from(choices))

    def filled(template, depth=2):
        choices = {"E": EXPRESSIONS if depth else NAMES, "A": ARGUMENTS, "~": GAPS, "^": OUTER_GAPS}
        return "".join(
            filled(one_of(choices[x]), depth - (x == "E")) if x in choices else x for x in template
        )

    indent, encoding = one_of([" ", "   ", "    ", "\t"]), one_of(list(ENCODINGS))
    statements = draw(st.lists(st.sampled_from(STATEMENTS), min_size=1, max_size=2))
    body = "".join(f">{line}\n" for each in statements for line in each.splitlines())
    template = f"{one_of(HEADERS)}{one_of(DECORATORS)}def run(self, x):\n{body}"
    text = ENCODINGS[encoding] + filled(template.replace(">", indent))
    first, *lines = text.splitlines()
    newlines = one_of([["\n"], ["\r\n"], ["\n", "\r\n"]])
    text = first + "".join(one_of(newlines) + line for line in lines) + one_of(["", *newlines])
    return text.encode(encoding)


def sites_in(source):
    """Where JAX could say that an operation was made: at any instruction of any function."""
    codes, sites = [compile(source.text, source.path, "exec", dont_inherit=True)], []
    for code in codes:
        codes += [each for each in code.co_consts if isinstance(each, CodeType)]
        sites += [site_of_instruction(source, code, at) for at in range(0, len(code.co_code), 2)]
    return [site for site in dict.fromkeys(sites) if site and site.is_in_function]


def outline_with(**known):
    return XlaOutline(**{each.name: None for each in fields(XlaOutline)} | known)


def wrapping_changes(site, framework):
    """The changes that only put something around an expression, or set a keyword in a call."""
    if not site.can_be_wrapped:
        return []
    outline = outline_with(
        layers={"layer": LayerSite(site, framework, None)},
        scans=[ScanSite(site, 8, 1)],
        compiler_options={},
    )
    heavy = SimpleNamespace(layer="layer", mnk=(1, 1, 1))
    changes = [
        fusion.barriers(outline, [SlowFusion([heavy, heavy], 2.0, 1.0)]),
        precision.in_bfloat16(outline, ["layer"]),
        remat.scan_bodies(outline),
    ]
    if isinstance(site.node, ast.Call):
        changes.append(Change("unroll", edits=scans.unrolling_edits(site, 4)))
    return changes


def recomputing_changes(site, framework):
    """Of two blocks that one line makes, the first alone, and both."""
    if not (site.can_be_wrapped and isinstance(site.node, ast.Call)):
        return []
    blocks = [BlockSite(name, 1, site, framework, "block", [], None) for name in "ab"]
    outline = outline_with(blocks=blocks, compiler_options={})
    return [remat.recompute(outline, chosen) for chosen in (blocks[:1], blocks)]


def combined(changes):
    whole = ORIGINAL
    for change in filter(None, changes):
        whole = whole.plus(change) or whole
    return whole


def patched_file(content, change, tool):
    Path("net.py").write_bytes(content)
    patch = diff_of(change.edits)[0].encode("utf-8", "surrogateescape")
    if change.edits:
        subprocess.run(tool.split(), input=patch, check=True, capture_output=True)
    return Path("net.py").read_bytes()


class WithoutEdits(ast.NodeTransformer):
    """Takes out all that `wrapping_changes` may have put in."""

    def visit_Import(self, node):
        return None if node.names[0].name.startswith("jax") else node

    def visit_keyword(self, node):
        return None if node.arg in ("unroll", "dtype") else self.generic_visit(node)

    def visit_Call(self, node):
        match node:
            case ast.Call(ast.Attribute(attr="optimization_barrier" | "checkpoint"), [inner]):
                return self.visit(inner)
            case ast.Call(ast.Attribute(inner, "astype")):
                return self.visit(inner)
            case ast.Call(ast.Call(ast.Call(ast.Attribute()), [ast.Lambda(body=inner)]), []):
                return self.visit(inner)
        return self.generic_visit(node)


def meaning_of(content):
    return ast.dump(WithoutEdits().visit(ast.parse(content)))


def function_of(*lines):
    return "".join(f"{line}\n" for line in ("def run(self, x):", *lines)).encode()


# Each example writes its file anew, so all can share the scratch folder.
@settings(max_examples=30, suppress_health_check=list(HealthCheck))
@given(
    stored_files(),
    st.sampled_from([None, "linen", "nnx", "haiku"]),
    st.sampled_from(["git apply", "patch -p1", "patch -p0"]),
)
@example(function_of("  q, k = f(x)"), None, "git apply")
@example(function_of("  return(x)@f(x)"), None, "git apply")
@example(function_of("  return lax.scan(f, (x  # a comment", "  ))"), None, "git apply")
@example(function_of("  return f(x, k=(y := 1))"), "nnx", "git apply")
@example(b"import flax; size = (\n1)\n" + function_of("  return f(x)"), None, "git apply")
@example(b"@(\ncache)\n" + function_of("  return f(x)"), None, "git apply")
def test_edited_source_is_valid_and_its_diff_applies(content, framework, tool):
    Path("net.py").write_bytes(content)
    sites = sites_in(read_source("net.py"))

    wrapping = [change for site in sites for change in wrapping_changes(site, framework)]
    wrapped = patched_file(content, combined(wrapping), tool)
    compile(wrapped, "net.py", "exec")
    assert meaning_of(wrapped) == meaning_of(content)

    # An inner call comes first, and then an outer one's edit is left out, so try both orders.
    remats = [change for site in sites for change in recomputing_changes(site, framework)]
    for changes in (remats, remats[::-1]):
        compile(patched_file(content, combined([*changes, *wrapping]), tool), "net.py", "exec")
