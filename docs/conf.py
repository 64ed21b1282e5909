"""Sphinx's settings for ``make docs``, and the directive that writes the reference's entries."""

import inspect
import re
import sys
from collections.abc import Iterator
from pathlib import Path

from docutils import nodes
from sphinx.application import Sphinx
from sphinx.pycode import ModuleAnalyzer
from sphinx.util.docutils import SphinxDirective

sys.path.insert(0, str(Path(__file__).parent / "reference"))

import public_names

import cdl_lightning

project = "cdl_lightning"
release = cdl_lightning.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
nitpicky = True

# The pages are also read on a git host, so they get its anchors and its punctuation.
myst_heading_anchors = 4
smartquotes = False

add_module_names = False
autodoc_typehints = "none"
python_maximum_signature_line_length = 88
toc_object_entries_show_parents = "hide"
napoleon_numpy_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]

html_theme = "furo"
html_title = project
html_static_path = ["reference/style.css"]
html_css_files = ["style.css"]
html_copy_source = False
html_show_copyright = False

ENTRIES = public_names.entries()
EXPORTED = public_names.exported()
INDENT = "   "


def module_and_name(path: str) -> tuple[str, str]:
    """Where a user finds an entry: under the package if it is exported, or else in its module."""
    if path in EXPORTED:
        return project, path
    module, _, name = path.rpartition(".")
    return f"{project}.{module}", name


def link(path: str, text: str) -> str:
    return f":py:obj:`{text} <{project}.{path}>`"


def entry_lines(path: str) -> Iterator[str]:
    """The reStructuredText for one entry."""
    entry = ENTRIES[path]
    module, name = module_and_name(path)
    if inspect.ismodule(entry):
        yield f".. automodule:: {entry.__name__}"
        return
    yield from (f".. currentmodule:: {module}", "")
    if not inspect.isclass(entry):
        yield f".. autofunction:: {module}::{name}"
        return
    signature = "()" if path in public_names.RESULTS else ""
    yield from (f".. autoclass:: {module}::{name}{signature}", "")
    for line in member_lines(entry, f"{module}::{name}"):
        yield from (INDENT + line, "")


def member_lines(cls: type, target: str) -> Iterator[str]:
    """A class's members. Those that a base with an entry of its own documents are links."""
    bases = {entry: path for path, entry in ENTRIES.items() if entry in cls.__mro__[1:]}
    members = public_names.members(cls)
    for base, path in bases.items():
        links = [link(f"{path}.{name}", name) for name in members if members[name] is base]
        inherited = f", from which it has {', '.join(links)}" if links else ""
        yield f"Its base is {link(path, base.__name__)}{inherited}."
    for name in documented_attributes(cls):
        yield f".. autoattribute:: {target}.{name}"
    for name, owner in members.items():
        if owner not in bases:
            kind = "property" if public_names.is_property(vars(owner)[name]) else "method"
            yield f".. auto{kind}:: {target}.{name}"


def documented_attributes(cls: type) -> Iterator[str]:
    """The class's own public attributes that have a docstring below them."""
    docstrings = ModuleAnalyzer.for_module(cls.__module__).find_attr_docs()
    for (owner, name), lines in docstrings.items():
        if owner == cls.__name__ and name[0] != "_" and public_names.INTERNAL not in "".join(lines):
            yield name


class Public(SphinxDirective):
    """``.. public:: OMP bases.dct`` writes the entries of these names from their docstrings."""

    required_arguments = 1
    final_argument_whitespace = True

    def run(self) -> list:
        texts = ["\n".join(entry_lines(path)) for path in self.arguments[0].split()]
        return self.parse_text_to_nodes("\n\n".join(texts))


# Lower-case names are left out, since an argument or a method may have the same name.
LINKED = {path.rpartition(".")[2]: path for path in ENTRIES if not path.islower()}
LINKED |= {f"cdl.{path}": path for path in EXPORTED if not inspect.ismodule(EXPORTED[path])}
LINKED |= {path: path for path in EXPORTED if "_" in path and "." not in path}


def link_public_names(
    app: Sphinx, kind: str, name: str, member: object, options: object, lines: list[str]
) -> None:
    """Make a link of each public name that a docstring has in double backticks."""

    def linked(match: re.Match[str]) -> str:
        return link(LINKED[match[1]], match[1]) if match[1] in LINKED else match[0]

    lines[:] = [re.sub(r"``(.+?)``", linked, line) for line in lines]


def mend_dashes(app: Sphinx, document: nodes.document) -> None:
    """Sphinx writes two hyphens after an argument's name, and leaves the dash to smartquotes."""
    for text in list(document.findall(nodes.Text)):
        if text == " -- ":
            text.parent.replace(text, nodes.Text(" \N{EN DASH} "))


def setup(app: Sphinx) -> None:
    app.add_directive("public", Public)
    app.connect("autodoc-process-docstring", link_public_names)
    app.connect("doctree-read", mend_dashes)
