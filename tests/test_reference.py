"""The reference has every public name, and each docstring has its arguments and an example."""

import builtins
import doctest
import inspect
import re
import runpy
import symtable
from collections import Counter
from pathlib import Path

import pytest

import cdl_lightning as cdl

PAGES = Path(__file__).parents[1] / "docs" / "reference"
PUBLIC = runpy.run_path(str(PAGES / "public_names.py"))
ENTRIES = PUBLIC["entries"]()
CLASSES = {path: entry for path, entry in ENTRIES.items() if inspect.isclass(entry)}
WITH_EXAMPLES = [
    path
    for path, entry in ENTRIES.items()
    if path not in PUBLIC["RESULTS"] and not inspect.ismodule(entry)
]


def docstring(entry):
    """Its own, since one that is inherited describes something else."""
    return inspect.cleandoc(entry.__doc__ or "")


def section_names(text, title):
    """The names that a section such as "Args" explains. A line may have several."""
    section = re.search(rf"^{title}:\n((?: {{4}}.*\n?)+)", text, re.MULTILINE)
    heads = re.findall(r"^ {4}([\w*, ]+): \S", section[1], re.MULTILINE) if section else []
    return {name.lstrip("*") for head in heads if head[0] != " " for name in head.split(", ")}


def example(entry):
    return "".join(line.source for line in doctest.DocTestParser().get_examples(docstring(entry)))


def documented_things():
    """Each entry, and each method or property once, under the class that documents it."""
    things = dict(ENTRIES)
    for cls in CLASSES.values():
        for name, owner in PUBLIC["members"](cls).items():
            things[f"{owner.__name__}.{name}"] = getattr(owner, name)
    return things


THINGS = documented_things()


def arguments(path):
    thing = THINGS[path]
    if path in PUBLIC["RESULTS"] or inspect.ismodule(thing) or PUBLIC["is_property"](thing):
        return set()
    if inspect.isclass(thing):
        if not any("__init__" in vars(base) for base in PUBLIC["our_classes"](thing)):
            return set()
        thing = thing.__init__
    return inspect.signature(thing).parameters.keys() - {"self", "cls"}


def test_the_pages_list_every_public_name_once():
    text = "".join(page.read_text("utf-8") for page in PAGES.glob("*.md"))
    listed = Counter(re.findall(r"^\.\. public:: (\S+)$", text, re.MULTILINE))
    assert {*cdl.__all__, "bases.dct", "metrics.Alignment", "report.write_report"} <= set(ENTRIES)
    assert listed == Counter(list(ENTRIES))


def test_members_are_ours_and_include_those_of_our_bases():
    members = PUBLIC["members"]
    assert list(members(cdl.DictionaryClassifier)) == ["fit", "predict_proba", "predict", "save"]
    assert {"fit", "partial_fit", "transform"} <= members(cdl.DictionaryLearner).keys()
    assert {"forward", "model", "curves"} <= members(cdl.SimCDL).keys()
    assert not {"training_step", "log", "parameters"} & members(cdl.SimCDL).keys()


@pytest.mark.parametrize("path", THINGS)
def test_the_docstring_gives_every_argument(path):
    """An argument is under "Args", or in backticks within a sentence."""
    text = docstring(THINGS[path])
    assert text, "it has no docstring"
    listed = section_names(text, "Args")
    in_sentences = set(re.findall(r"``(\w+)``", text.partition("Args:")[0]))
    assert not arguments(path) - listed - in_sentences, "these arguments are not explained"
    assert not listed - arguments(path) or path in PUBLIC["RESULTS"], "these are no arguments"


@pytest.mark.parametrize("path", CLASSES)
def test_the_docstring_gives_every_fitted_attribute(path):
    cls = CLASSES[path]
    source = "".join(map(inspect.getsource, PUBLIC["our_classes"](cls)))
    fitted = set(re.findall(r"self\.([a-z]\w*_) = ", source))
    with_docstrings = set(re.findall(r'self\.(\w+)(?:: .+)? = .+\n +"""', source))
    assert not fitted - with_docstrings - section_names(docstring(cls), "Attributes")


@pytest.mark.parametrize("path", WITH_EXAMPLES)
def test_an_example_uses_the_name(path):
    """The figures share the example of their module, so that their models are fitted once."""
    source = example(ENTRIES[path])
    if path.startswith("report."):
        source += example(cdl.report)
    name = path.rpartition(".")[2]
    assert re.search(rf"\b{name}\b", source), "no example uses it"


@pytest.mark.parametrize("path", [path for path, thing in THINGS.items() if example(thing)])
def test_the_example_has_its_own_imports(path):
    """A doctest also sees its module's names, which a reader who copies it does not have."""
    symbols = symtable.symtable(example(THINGS[path]), path, "exec").get_symbols()
    undefined = {symbol.get_name() for symbol in symbols if not symbol.is_local()}
    assert not undefined - vars(builtins).keys()
