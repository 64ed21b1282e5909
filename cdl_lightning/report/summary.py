"""A run in words, for the terminal; and the HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import TYPE_CHECKING, TypeAlias

from cdl_lightning.base.files import Location, atomic
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Column
from cdl_lightning.model.tensor_file import Json

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Section: TypeAlias = tuple[str, str, "str | Figure"]
"""A part of a report: its title, a line of text, and then HTML or a matplotlib figure."""

# In the terminal, each line's title is padded to this width.
_TITLE_WIDTH = 13
_MOST_COLUMNS_LISTED = 6
_MOST_CLASSES_LISTED = 6
_MOST_RECALLS_LISTED = 6
_PERCENTAGES = ("accuracy", "recall at 10")
# A detector holds no rows out, and files the scores of its training rows under this measure.
ANOMALY_MEASURE = "median anomaly score"
_SPLIT_PHRASES = {
    "random rows": ", drawn at random",
    "groups": ", in whole groups",
    "pairs": ", whose rows training did not have",
    "time blocks": ", in long blocks, since the rows are in time order",
}
_COLUMN_KIND_TITLES = {
    "number": "Numbers",
    "category": "Categories",
    "date": "Dates",
    "vector": "Vectors",
    "left out": "Left out",
}

_PAGE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>{title}</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1c2430; background: white;
        max-width: 56rem; margin: 2rem auto; padding: 0 1rem }}
h1 {{ margin-bottom: .4rem }} h2 {{ margin: 2.2rem 0 .2rem }}
.score {{ background: #eaf2fa; border-left: 4px solid #2166ac; padding: .7rem 1rem }}
th {{ text-align: left; vertical-align: top; padding-right: 1.5rem }}
h2 + p {{ color: #566070; margin-top: 0 }} img {{ max-width: 100% }}
.list {{ overflow-x: auto }}
.list table {{ border-collapse: collapse; font-size: 14px; width: 100% }}
.list th {{ overflow-wrap: anywhere; min-width: 4.5em }}
.list th, .list td {{ padding: .3rem .7rem .3rem 0; border-bottom: 1px solid #dde3ea }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def display_name(name: object, most: int = 28) -> str:
    """A user's name for something, cut to ``most`` characters, none of which steers a terminal."""
    text = "".join(character if character.isprintable() else " " for character in str(name))
    if len(text) <= most:
        return text
    return f"{text[: most - 1]}…"


def describe_data(dataset: Dataset) -> str:
    """The lines that ``cdl fit`` prints about what it has read."""
    facts = data_facts(dataset, most_columns=_MOST_COLUMNS_LISTED)
    return "\n".join(_titled_line(title, text) for title, text in facts.items())


def _titled_line(title: str, text: str) -> str:
    return title.ljust(_TITLE_WIDTH) + text


def data_facts(dataset: Dataset, most_columns: int) -> dict[str, str]:
    """Texts by their titles: the rows, the columns of each kind, and what the reader assumed.

    Args:
        dataset: The training data. Windows are described by the recording that they were cut from.
        most_columns: How many columns of a kind are named. Those that were left out all are.
    """
    if dataset.cut_from is None:
        description = _rows_text(dataset)
        schema = dataset.schema
    else:
        description, schema = dataset.cut_from

    facts = {"Data": description}
    time_names = (schema.time_column or "").split(",")
    channels = [column for column in schema.channels or () if column.name not in time_names]
    for kind, title in _COLUMN_KIND_TITLES.items():
        columns = [column for column in schema.table or channels if column.kind == kind]
        if columns:
            n_listed = len(columns) if kind == "left out" else most_columns
            facts[title] = _columns_text(columns, n_listed)
    if "Left out" in facts and dataset.cut_from is None:
        facts["Left out"] += '. To keep one: --data.kinds "{NAME: number}"'
        if schema.table:  # A sequence's channels can only be numbers.
            facts["Left out"] += ", or category or date"
    if dataset.notes:
        facts["Note"] = " ".join(dataset.notes)
    return facts


def _columns_text(columns: Sequence[Column], n_listed: int) -> str:
    """The first ``n_listed`` columns by name, and the number of the others."""
    text = ", ".join(_column_text(column) for column in columns[:n_listed])
    if len(columns) > n_listed:
        text += f" and {len(columns) - n_listed:,} more"
    return text


def _column_text(column: Column) -> str:
    """The column's name, with a detail that suits its kind, as in "plan (3 levels)"."""
    detail_by_kind = {
        "category": f"{len(column.levels):,} levels",
        "date": " ".join(column.parts),
        "vector": f"{column.size:,} long",
        "left out": column.reason,
    }
    detail = detail_by_kind.get(column.kind)
    if not detail:
        return display_name(column.name)
    return f"{display_name(column.name)} ({detail})"


def _rows_text(dataset: Dataset) -> str:
    """The number and the size of the samples, the column of their ids, and their labels."""
    schema = dataset.schema
    if dataset.kind == "sequences":
        n_steps, n_channels = schema.shape
        count = f"{len(dataset.rows):,} sequences"
        size = f"up to {n_steps:,} steps of {n_channels} channel(s)"
    else:
        noun = "pairs" if dataset.rows.are_paired else "rows"
        count = f"{len(dataset.rows.pairs()):,} {noun}"
        size = f"{dataset.rows.n_features:,} features"
    if schema.image_shape:
        size += f" ({'x'.join(map(str, schema.image_shape))} images)"

    phrases = [count, size]
    if schema.id_column:
        phrases.append(f"ids in '{display_name(schema.id_column)}'")
    phrases.append(_labels_text(dataset))
    return ", ".join(phrases)


def _labels_text(dataset: Dataset) -> str:
    """The classes with their sizes, or the range of those; and the number of unlabelled rows."""
    if dataset.classes is None or not len(dataset.classes):
        return "no labels"
    sizes = [len(class_rows) for class_rows in dataset.rows.pairs().by_class()]
    if len(sizes) <= _MOST_CLASSES_LISTED:
        named_sizes = zip(dataset.classes, sizes, strict=True)
        detail = ", ".join(f"{display_name(name)}: {size:,}" for name, size in named_sizes)
    else:
        detail = f"{min(sizes):,} to {max(sizes):,} rows each"

    noun = "classes" if len(sizes) > 1 else "class"
    text = f"{len(sizes):,} {noun} ({detail})"
    n_unlabelled = len(dataset.rows.pairs()) - sum(sizes)
    if n_unlabelled:
        text += f", {n_unlabelled:,} unlabelled"
    return text


def describe_choices(task: str, chosen: Mapping[str, object], method: str) -> str:
    """The lines that ``cdl fit`` prints about its plan, whose fields the arguments are.

    Args:
        task: The task's name.
        chosen: The settings that were chosen.
        method: The model in a few words. If it is empty, the dictionary is described instead.
    """
    if not method:
        method = f"{chosen['n_atoms']:,} atoms, {chosen['coder']}"
    task_line = _titled_line("Task", f"{task}: {method}")
    preprocessing_line = _titled_line("Preprocess", str(chosen["preprocessing"]))
    return f"{task_line}\n{preprocessing_line}"


def describe_score(summary: Json) -> str:
    """The lines that ``cdl fit`` prints about the result in a model's ``summary``."""
    text = _titled_line(score_title(summary), score_text(summary))
    if summary.get("refitted"):
        text += "\n" + _titled_line("", "The saved model then learned from those rows too.")
    return text


def score_title(summary: Json) -> str:
    """The title for ``score_text``. A job such as clustering has a result in place of a score."""
    if "result" in summary:
        return "Result"
    if (summary.get("held_out") or {}).get("measure") == ANOMALY_MEASURE:
        return "Scores"
    return "Held out"


def score_text(summary: Json) -> str:
    """The held-out score in a model's ``summary``, with its baseline and whatever else is known."""
    held_out = summary.get("held_out")
    if not held_out:
        return summary.get("result", "no score, as no rows could be held out")

    number_format = ".1%" if held_out["measure"] in _PERCENTAGES else ".3f"
    clauses = [_main_score_text(held_out, number_format)]
    if held_out.get("baseline"):
        baseline_value = format(held_out["baseline_value"], number_format)
        clauses.append(f"baseline, {held_out['baseline']}: {baseline_value}")
    if "roc_auc" in held_out:
        clauses.append(f"ROC-AUC {held_out['roc_auc']:.3f}")
    if held_out.get("recall"):
        clauses.append(_recall_text(held_out["recall"]))
    if "contamination" in summary:
        clauses.append(f"the threshold flags {summary['contamination']:.1%}")
    if "threshold" in summary:
        clauses.append(f"scores above {summary['threshold']:.3g} are flagged")
    return "; ".join(clauses)


def _main_score_text(held_out: Json, number_format: str) -> str:
    """As in "accuracy 97.2% (95% interval 85.8% to 99.5%) on 36 rows, drawn at random"."""
    text = f"{held_out['measure']} {held_out['value']:{number_format}}"
    if held_out.get("interval"):
        low, high = held_out["interval"]
        text += f" (95% interval {low:{number_format}} to {high:{number_format}})"
    unit = held_out.get("unit", "rows")
    if held_out["measure"] == ANOMALY_MEASURE:
        text += f" on {held_out['rows']:,} training {unit}"
        if unit == "rows":
            text += ", each scored by the dictionaries that did not learn from it"
        return text
    text += f" on {held_out['rows']:,} {unit}"
    return text + _SPLIT_PHRASES.get(held_out.get("split", ""), "")


def _recall_text(recall: Mapping[str, float]) -> str:
    """The classes' recalls, lowest first. Of many classes, only the lowest are listed."""
    worst_classes = sorted(recall, key=lambda name: recall[name])[:_MOST_RECALLS_LISTED]
    title = "lowest recall" if len(recall) > len(worst_classes) else "recall"
    values = ", ".join(f"{display_name(name)}: {recall[name]:.0%}" for name in worst_classes)
    return f"{title} {values}"


class Html(str):
    """Markup, in which any user's text has been escaped."""


def write_page(path: Location, title: str, body: str) -> None:
    """Write an HTML page to ``path``. Its ``title`` is plain text, and its ``body`` is markup."""
    page = _PAGE.format(title=escape(title), body=body)
    with atomic(path) as draft:
        draft.write_text(page, encoding="utf-8", errors="replace")


def html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    """The markup of a table. The cells of ``header`` and ``rows`` are escaped, unless ``Html``."""
    lines = [_html_row(header, tag="th")]
    lines.extend(_html_row(cells, tag="td") for cells in rows)
    markup = "\n".join(lines)
    return f'<div class="list"><table>{markup}</table></div>'


def _html_row(cells: Sequence[object], tag: str) -> str:
    texts = (cell if isinstance(cell, Html) else escape(str(cell)) for cell in cells)
    return "<tr>" + "".join(f"<{tag}>{text}" for text in texts)
