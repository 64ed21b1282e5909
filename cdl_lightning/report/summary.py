"""A run in words, for the terminal; and the HTML page, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from cdl_lightning.base.files import Location, atomic
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Column

_RECALLS_SHOWN = 6
_SPLITS = {
    "random rows": ", drawn at random",
    "groups": ", in whole groups",
    "time blocks": ", in long blocks, since the rows are in time order",
}
_KINDS = {
    "number": "Numbers",
    "category": "Categories",
    "date": "Dates",
    "vector": "Vectors",
    "left out": "Left out",
}
# A title, a line of text, and HTML or a matplotlib figure.
Section = tuple[str, str, Any]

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
.list th, .list td {{ padding: .3rem .7rem .3rem 0; border-bottom: 1px solid #dde3ea }}
</style>
<h1>{title}</h1>
{body}
</html>
"""


def shown(name: object, most: int = 28) -> str:
    """A user's name for something, short, and free of characters that would steer a terminal."""
    text = "".join(c if c.isprintable() else " " for c in str(name))
    return text if len(text) <= most else f"{text[: most - 1]}…"


def describe_data(data: Dataset) -> str:
    return "\n".join(f"{title:<13}{text}" for title, text in data_facts(data).items())


def data_facts(data: Dataset, most: int = 6) -> dict[str, str]:
    """The rows; each kind of column, with ``most`` of its names; and what the reader assumed."""
    text, schema = data.cut_from or (_rows_text(data), data.schema)
    facts, table = {"Data": text}, schema.table or ()
    for kind, title in _KINDS.items():
        if names := [_column_text(column) for column in table if column.kind == kind]:
            listed = len(names) if kind == "left out" else most
            facts[title] = ", ".join(names[:listed])
            facts[title] += f" and {len(names) - listed:,} more" * (len(names) > listed)
    if "Left out" in facts and not data.cut_from:
        facts["Left out"] += ". To keep one: --data.kinds '{NAME: number}', or category or date"
    return facts | ({"Note": " ".join(data.notes)} if data.notes else {})


def _column_text(column: Column) -> str:
    detail = {
        "category": f"{len(column.levels):,} levels",
        "date": " ".join(column.parts),
        "vector": f"{column.size:,} long",
        "left out": column.reason,
    }.get(column.kind)
    return shown(column.name) + f" ({detail})" * bool(detail)


def _rows_text(data: Dataset) -> str:
    rows, schema = data.rows, data.schema
    facts = [f"{len(rows):,} rows", f"{rows.n_features:,} features"]
    if data.kind == "sequences":
        steps, channels = schema.shape
        facts = [f"{len(rows):,} sequences", f"up to {steps:,} steps of {channels} channel(s)"]
    if schema.image_shape:
        facts[-1] += f" ({'x'.join(map(str, schema.image_shape))} images)"
    if schema.id_column:
        facts.append(f"ids in '{shown(schema.id_column)}'")
    if data.classes is None or not len(data.classes):
        facts.append("no labels")
    else:
        sizes = [len(own) for own in rows.by_class()]
        detail = f"{min(sizes):,} to {max(sizes):,} rows each"
        if len(sizes) <= 6:
            detail = ", ".join(
                f"{shown(c)}: {n:,}" for c, n in zip(data.classes, sizes, strict=True)
            )
        facts.append(f"{len(sizes):,} class{'es' * (len(sizes) > 1)} ({detail})")
        if unlabelled := len(rows) - sum(sizes):
            facts.append(f"{unlabelled:,} unlabelled")
    return ", ".join(facts)


def describe_choices(task: str, chosen: Mapping[str, Any], method: str) -> str:
    """``method`` is empty for a model with a dictionary of rows."""
    method = method or f"{chosen['n_atoms']:,} atoms, {chosen['coder']}"
    choice = f"{task}: {method}"
    return f"Task         {choice}\nPreprocess   {chosen['preprocessing']}"


def score_title(summary: dict[str, Any]) -> str:
    return "Result" if "result" in summary else "Held out"


def score_text(summary: dict[str, Any]) -> str:
    score = summary.get("held_out")
    if not score:
        return summary.get("result", "no score, as no rows could be held out")
    style = ".1%" if score["measure"] == "accuracy" else ".3f"
    text = f"{score['measure']} {score['value']:{style}}"
    if interval := score.get("interval"):
        text += f" (95% interval {interval[0]:{style}} to {interval[1]:{style}})"
    split = _SPLITS.get(score.get("split"), "")
    text += f" on {score['rows']:,} {score.get('unit', 'rows')}{split}"
    if score.get("baseline"):
        text += f"; baseline, {score['baseline']}: {score['baseline_value']:{style}}"
    if "roc_auc" in score:
        text += f"; ROC-AUC {score['roc_auc']:.3f}"
    if recall := score.get("recall"):
        lowest = sorted(recall, key=recall.get)[:_RECALLS_SHOWN]
        text += "; lowest recall" if len(recall) > len(lowest) else "; recall"
        text += " " + ", ".join(f"{shown(name)}: {recall[name]:.0%}" for name in lowest)
    if "contamination" in summary:
        text += f"; the threshold flags {summary['contamination']:.1%}"
    if "threshold" in summary:
        text += f"; scores above {summary['threshold']:.3g} are flagged"
    return text


def describe_score(summary: dict[str, Any]) -> str:
    after = "\n             The saved model then learned from those rows too."
    after *= summary.get("refitted", False)
    return f"{score_title(summary):<13}{score_text(summary)}{after}"


class Html(str):
    """Markup, in which any user's text has been escaped."""


def write_page(path: Location, title: str, body: str) -> None:
    with atomic(path) as draft:
        page = _PAGE.format(title=escape(title), body=body)
        draft.write_text(page, encoding="utf-8", errors="replace")


def html_table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    def line(tag: str, cells: Sequence[object]) -> str:
        texts = (cell if isinstance(cell, Html) else escape(str(cell)) for cell in cells)
        return "<tr>" + "".join(f"<{tag}>{text}" for text in texts)

    lines = "\n".join([line("th", header), *(line("td", cells) for cells in rows)])
    return f'<div class="list"><table>{lines}</table></div>'
