"""Each atom beside the rows that use it most, as text or as pictures."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from cdl_lightning.data.schema import Schema
from cdl_lightning.model.pictures import mosaic
from cdl_lightning.report.summary import shown


def meanings_table(ranked: Sequence[tuple[int, float, list[Any]]], schema: Schema) -> str:
    """From ``Strongest.ranked``, whose items are raw rows of images, or else text."""
    lines = ["<tr><th>atom<th>used by<th>its strongest rows"]
    for atom, share, items in ranked:
        if items and isinstance(items[0], np.ndarray):
            cell = _picture(np.nan_to_num(np.stack(items).astype(float)), schema)
        else:
            cell = ("<br>" if any(" " in str(item) for item in items) else ", ").join(
                escape(shown(item, 160)) for item in items
            )
        lines.append(f"<tr><td>{atom}<td>{share:.1%}<td>{cell}")
    return '<div class="list"><table>{}</table></div>'.format("\n".join(lines))


def _picture(rows: np.ndarray, schema: Schema) -> str:
    from PIL import Image

    png = io.BytesIO()
    Image.fromarray((255 * mosaic(rows, schema, len(rows))).astype(np.uint8)).save(png, "PNG")
    source = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
    return f'<img alt="rows" height="48" style="image-rendering: pixelated" src="{source}">'
