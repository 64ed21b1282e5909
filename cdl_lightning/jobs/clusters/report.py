"""The report's sections on clusters: a map of the rows, and what is particular to each cluster."""

from collections.abc import Iterator
from html import escape
from typing import Any

import numpy as np
import torch
from matplotlib.figure import Figure
from numpy import ndarray

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.schema import Schema, in_words, rounded
from cdl_lightning.data.statistics import column_moments, principal_axes, without_wild_cells
from cdl_lightning.jobs.clusters.head import Clusters
from cdl_lightning.jobs.features.report import examples
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, figure_grid
from cdl_lightning.report.summary import Html, Section, html_table, shown

_ROWS, _MAPPED, _LISTED, _COLUMNS = 4000, 1200, 100, 4


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    rng, schema, head = numpy_stream(0, "report"), model.schema, model.head
    rows = dataset.rows.sample(rng, _ROWS if dataset.kind == "rows" else _MAPPED)
    raw, labels = rows.raw().double(), model.predict(model.block_of(rows))
    is_table = type(head) is Clusters and not head.uses_codes
    if isinstance(head, Clusters):  # A column that tells no clusters apart must not split the map.
        x = head.features(model, *model.preprocess(raw))
        x = x if not is_table else x * (head.coefficients.norm(dim=1) + 1e-9).sqrt()
    else:
        x = model.require(SequenceHead).features(*model.preprocess(raw))[0]
    x = (x := x.float() - x.float().mean(0)) @ principal_axes(x, 50)[0].T
    some = rng.permutation(len(x))[:_MAPPED]
    text = "Similar rows lie close together, by t-SNE. The gaps between clusters are not to scale."
    yield "A map of the rows", text, _map(x[some].numpy(), labels[some])
    sizes, lines, typical = model.summary["chosen"]["cluster_sizes"], [], {}
    is_embedded = not is_table and (dataset.texts or not schema.columns)
    has_columns = dataset.kind == "rows" and not (schema.image_shape or is_embedded)
    names = dataset.texts or dataset.ids or range(1, len(dataset.rows) + 1)
    for cluster in np.unique(labels)[:_LISTED].tolist():
        own = np.flatnonzero(labels == cluster)
        own = own[np.argsort(-(unit_rows(x[own]) @ x[own].mean(0)).numpy())[:8]]
        items = raw[own].numpy() if schema.image_shape else [names[i] for i in rows.index[own[:3]]]
        described = [_differences(schema, raw, labels == cluster)] if has_columns else []
        share, typical[cluster] = f"{sizes[cluster] / sum(sizes):.0%}", raw[own[:3]]
        pictured = examples(list(items), schema)
        lines.append([cluster, f"{sizes[cluster]:,}", share, *described, pictured])
    header = ["cluster", "rows", "share", *["how it differs"] * has_columns, "typical rows"]
    yield "The clusters", "The largest come first.", html_table(header, lines)
    if dataset.kind == "sequences":
        figure, panels = figure_grid(min(len(typical), 24), 3, 1.5)
        for panel, (cluster, samples) in zip(panels, typical.items(), strict=False):
            panel.plot(samples.unflatten(1, schema.shape)[..., 0].T, color=BLUE, lw=0.8, alpha=0.6)
            panel.set_title(f"cluster {cluster}", loc="left", size=10)
        yield "Typical sequences", "The first channel of three from each cluster.", figure


def _map(x: ndarray, labels: ndarray) -> Figure:
    from sklearn.manifold import TSNE

    if x.shape[1] > 2:
        x = TSNE(perplexity=min(30, len(x) / 4), max_iter=400, random_state=0).fit_transform(x)
    x = np.pad(x, ((0, 0), (0, 2 - x.shape[1])))
    x, placed = (x - x.min(0)) / (np.ptp(x, axis=0) + 1e-9), list[ndarray]()
    figure, (panel,) = figure_grid(1, 1, 5)
    colours = 2 * labels % 20 + labels // 10 % 2  # The darker half of the palette comes first.
    panel.scatter(*x.T, c=colours, cmap="tab20", vmin=-0.5, vmax=19.5, s=12, lw=0)
    panel.axis("off")
    box: dict[str, Any] = {"boxstyle": "round", "fc": "white", "lw": 0, "alpha": 0.8}
    for cluster in np.unique(labels):
        own = x[labels == cluster]
        middle = own[np.abs(own - np.median(own, 0)).sum(1).argmin()]
        if all(np.abs(middle - other).max() > 0.05 for other in placed):
            panel.annotate(str(cluster), middle, ha="center", va="center", bbox=box)
            placed.append(middle)
    return figure


def _differences(schema: Schema, raw: torch.Tensor, own: ndarray) -> Html:
    """The columns in which the rows ``own`` differ most from all, in standard deviations."""
    (means, spreads), found = column_moments(raw), []
    own_means = without_wild_cells(raw)[own].nanmean(0)
    for place, (mean, spread, ours) in enumerate(np.c_[means, spreads, own_means].tolist()):
        values = raw[:, place]
        if place in schema.categories or len(values[~values.isnan()].unique()) == 2:
            levels = values[~values.isnan()].unique()
            holds = (values[:, None] == levels).double()
            here, overall = holds[own].mean(0), holds.mean(0)
            size, top = ((here - overall) / (overall * (1 - overall) + 0.02).sqrt()).max(0)
            level = _spelled(schema, place, float(levels[top]))
            words = f"{level} in {here[top]:.0%} (overall {overall[top]:.0%})"
            found.append((float(size), place, words))
        elif spread > 0 and not np.isnan(ours):
            here, overall = (_spelled(schema, place, rounded(v, spread)) for v in (ours, mean))
            words = f"{'higher' if ours > mean else 'lower'}, about {here} (overall {overall})"
            found.append((abs(ours - mean) / spread, place, words))
    found = sorted(found, reverse=True)[:_COLUMNS]
    clear = [line for line in found if line[0] >= max(0.25, 0.3 * found[0][0])]
    lines = (f"<b>{escape(schema.title_of(p))}</b>: {escape(text)}" for _, p, text in clear)
    return Html("<br>".join(lines) or "near the average")


def _spelled(schema: Schema, place: int, value: float) -> str:
    words = in_words(schema, place, value)
    is_date = schema.sources[place].kind == "date"
    return shown(words, 40) if isinstance(words, str) else f"{words:{'' if is_date else ','}.10g}"
