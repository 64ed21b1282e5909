"""What every page has: one HTML file, with no scripts and nothing to fetch."""

from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

from cdl_lightning.base.files import Location, atomic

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
