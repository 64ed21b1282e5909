"""The report's sections on clusters: a map of the rows, and what is particular to each cluster."""

from collections.abc import Iterator, Sequence
from html import escape
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import Schema, in_words, rounded
from cdl_lightning.data.statistics import column_moments, principal_axes, without_wild_cells
from cdl_lightning.jobs.clusters.head import Clusters
from cdl_lightning.jobs.features.report import examples
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, figure_grid
from cdl_lightning.report.summary import Html, Section, display_name, html_table

# The clusters are described from a sample of this many rows, or of so many sequences.
_SAMPLED_ROWS = 4000
_SAMPLED_SEQUENCES = 1200
# Rows are mapped, and judged typical, by this many principal components of their features.
_N_COMPONENTS = 50

_MAPPED_ROWS = 1200
_MAX_PERPLEXITY = 30
_TSNE_STEPS = 400
# A cluster's number is left off the map if it is within this share of the side from another's.
_MIN_NUMBER_DISTANCE = 0.05

_MAX_LISTED_CLUSTERS = 100
_MAX_PLOTTED_CLUSTERS = 24
_TYPICAL_IMAGES = 8
_TYPICAL_ROWS = 3

_MAX_DIFFERENCES = 4
# A difference is named if it has this many standard deviations, and this share of the largest.
_MIN_DIFFERENCE = 0.25
_MIN_SHARE_OF_LARGEST = 0.3
# This is added to the variance of a level's indicator, so that a rare level does not stand out.
_LEVEL_VARIANCE_FLOOR = 0.02
_MAX_VALUE_LENGTH = 40


class _Sample(NamedTuple):
    """The rows from which the report is made."""

    rows: Rows
    raw: Tensor
    labels: ndarray
    """Each row's cluster."""
    points: Tensor
    """The principal components of each row's features."""

    def listed_clusters(self) -> list[int]:
        """The largest of the clusters that have rows in the sample."""
        return np.unique(self.labels)[:_MAX_LISTED_CLUSTERS].tolist()

    def most_typical(self, cluster: int, count: int) -> ndarray:
        """The positions of the members whose points have the largest cosine with their mean."""
        members = np.flatnonzero(self.labels == cluster)
        points = self.points[members]
        similarities = (unit_rows(points) @ points.mean(0)).numpy()
        return members[np.argsort(-similarities)[:count]]


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """A map of the rows, a table of the clusters, and for sequences a plot of typical ones."""
    rng = numpy_stream(0, "report")
    rows = dataset.rows.sample(rng, _SAMPLED_ROWS if dataset.kind == "rows" else _SAMPLED_SEQUENCES)
    raw = rows.cut_short().raw().double()
    labels = model.predict(model.block_of(rows))
    sample = _Sample(rows=rows, raw=raw, labels=labels, points=_points(model, raw))

    mapped = rng.permutation(len(rows))[:_MAPPED_ROWS]
    text = "Similar rows lie close together, by t-SNE. The gaps between clusters are not to scale."
    yield "A map of the rows", text, _map_figure(sample.points[mapped].numpy(), labels[mapped])
    yield "The clusters", "The largest come first.", _cluster_table(model, dataset, sample)
    if dataset.kind == "sequences":
        figure = _sequences_figure(model.schema, sample)
        yield "Typical sequences", "The first channel of three from each cluster.", figure


def _is_clustered_as_table(model: Model) -> bool:
    """Whether the head takes the preprocessed columns themselves, and no codes or graph points."""
    return type(model.head) is Clusters and not model.head.uses_codes


def _points(model: Model, raw: Tensor) -> Tensor:
    """The principal components of the features by which the head tells the rows apart."""
    x, mask = model.preprocess(raw)
    if isinstance(model.head, Clusters):
        features = model.head.features(model, x, mask)
        if _is_clustered_as_table(model):
            # A column that tells no clusters apart must not split the map.
            importances = model.head.coefficients.norm(dim=1) + 1e-9
            features = features * importances.sqrt()
    else:
        features = model.require(SequenceHead).features(x, mask).wins

    features = features.float()
    centred = features - features.mean(0)
    return centred @ principal_axes(centred, _N_COMPONENTS).axes.T


def _map_figure(points: ndarray, labels: ndarray) -> Figure:
    """A scatter plot of the points, in the colours of their clusters."""
    positions = _map_positions(points)
    # The palette has ten pairs of a dark and a light colour. The first ten clusters get the dark.
    pairs = labels % 10
    shades = labels // 10 % 2
    figure, (panel,) = figure_grid(1, 1, 5)
    panel.scatter(
        *positions.T, c=2 * pairs + shades, cmap="tab20", vmin=-0.5, vmax=19.5, s=12, lw=0
    )
    panel.axis("off")
    _write_cluster_numbers(panel, positions, labels)
    return figure


def _map_positions(points: ndarray) -> ndarray:
    """The points in the unit square, by t-SNE if they have more than two dimensions."""
    from sklearn.manifold import TSNE

    if points.shape[1] > 2:
        perplexity = min(_MAX_PERPLEXITY, len(points) / 4)
        tsne = TSNE(perplexity=perplexity, max_iter=_TSNE_STEPS, random_state=0)
        points = tsne.fit_transform(points)
    points = np.pad(points, ((0, 0), (0, 2 - points.shape[1])))
    return (points - points.min(0)) / (np.ptp(points, axis=0) + 1e-9)


def _write_cluster_numbers(panel: Axes, positions: ndarray, labels: ndarray) -> None:
    """Write each number on the member nearest its cluster's median, unless one is there already."""
    box = {"boxstyle": "round", "fc": "white", "lw": 0, "alpha": 0.8}
    occupied: list[ndarray] = []
    for cluster in np.unique(labels):
        members = positions[labels == cluster]
        distances = np.abs(members - np.median(members, 0)).sum(1)
        middle = members[distances.argmin()]
        if all(np.abs(middle - other).max() > _MIN_NUMBER_DISTANCE for other in occupied):
            panel.annotate(str(cluster), middle, ha="center", va="center", bbox=box)
            occupied.append(middle)


def _cluster_table(model: Model, dataset: Dataset, sample: _Sample) -> str:
    """An HTML table with each cluster's size, how its columns differ, and its typical rows."""
    sizes = model.summary["chosen"]["cluster_sizes"]
    describes_columns = _has_readable_columns(model, dataset)
    header = ["cluster", "rows", "share"]
    if describes_columns:
        header.append("how it differs")
    header.append("typical rows")

    lines = []
    for cluster in sample.listed_clusters():
        cells = [cluster, f"{sizes[cluster]:,}", f"{sizes[cluster] / sum(sizes):.0%}"]
        if describes_columns:
            cells.append(_describe_differences(model.schema, sample.raw, sample.labels == cluster))
        cells.append(_typical_rows(model.schema, dataset, sample, cluster))
        lines.append(cells)
    return html_table(header, lines)


def _has_readable_columns(model: Model, dataset: Dataset) -> bool:
    """Whether a single column means something, as it does not in a sequence, image or embedding."""
    if dataset.kind != "rows" or model.schema.image_shape:
        return False
    if _is_clustered_as_table(model):
        return True
    return bool(model.schema.columns) and not dataset.texts


def _typical_rows(schema: Schema, dataset: Dataset, sample: _Sample, cluster: int) -> Html:
    """A strip of a cluster's typical images, or else the names of its typical rows."""
    if schema.image_shape:
        images = sample.raw[sample.most_typical(cluster, _TYPICAL_IMAGES)].numpy()
        return examples(list(images), schema)
    names = _row_names(dataset)
    row_numbers = sample.rows.index[sample.most_typical(cluster, _TYPICAL_ROWS)]
    return examples([names[number] for number in row_numbers], schema)


def _row_names(dataset: Dataset) -> Sequence[object]:
    """The rows' texts, or else their ids, or else their numbers from 1."""
    if dataset.texts:
        return dataset.texts
    if dataset.ids:
        return dataset.ids
    return range(1, len(dataset.rows) + 1)


def _sequences_figure(schema: Schema, sample: _Sample) -> Figure:
    """A panel for each cluster, with the first channel of its typical sequences."""
    clusters = sample.listed_clusters()[:_MAX_PLOTTED_CLUSTERS]
    figure, panels = figure_grid(len(clusters), 3, 1.5)
    for panel, cluster in zip(panels, clusters, strict=True):
        typical = sample.raw[sample.most_typical(cluster, _TYPICAL_ROWS)]
        first_channels = typical.unflatten(1, (-1, schema.shape[1]))[..., 0]
        panel.plot(first_channels.T, color=BLUE, lw=0.8, alpha=0.6)
        panel.set_title(f"cluster {cluster}", loc="left", size=10)
    return figure


class _Difference(NamedTuple):
    """How a cluster differs from all rows in one column. These sort by their size."""

    size: float
    """In standard deviations of the column."""
    place: int
    words: str


def _describe_differences(schema: Schema, raw: Tensor, is_member: ndarray) -> Html:
    """Name the columns in which a cluster's members differ most from all rows."""
    largest = sorted(_differences(schema, raw, is_member), reverse=True)[:_MAX_DIFFERENCES]
    lines = []
    for difference in largest:
        if difference.size >= max(_MIN_DIFFERENCE, _MIN_SHARE_OF_LARGEST * largest[0].size):
            title = schema.title_of(difference.place)
            lines.append(f"<b>{escape(title)}</b>: {escape(difference.words)}")
    return Html("<br>".join(lines) or "near the average")


def _differences(schema: Schema, raw: Tensor, is_member: ndarray) -> Iterator[_Difference]:
    """One for each column that can differ: by a level if it has levels, and else by its mean."""
    moments = column_moments(raw)
    member_means = without_wild_cells(raw)[is_member].nanmean(0)
    for place, values in enumerate(raw.T):
        levels = values[~values.isnan()].unique()
        mean = float(moments.mean[place])
        spread = float(moments.spread[place])
        member_mean = float(member_means[place])
        if place in schema.categories or len(levels) == 2:
            yield _level_difference(schema, place, values, levels, is_member)
        elif spread > 0 and not np.isnan(member_mean):
            direction = "higher" if member_mean > mean else "lower"
            in_cluster = _value_text(schema, place, rounded(member_mean, spread))
            overall = _value_text(schema, place, rounded(mean, spread))
            words = f"{direction}, about {in_cluster} (overall {overall})"
            yield _Difference(size=abs(member_mean - mean) / spread, place=place, words=words)


def _level_difference(
    schema: Schema, place: int, values: Tensor, levels: Tensor, is_member: ndarray
) -> _Difference:
    """The level of a column that is most over-represented among a cluster's members."""
    indicators = (values[:, None] == levels).double()
    member_shares = indicators[is_member].mean(0)
    shares = indicators.mean(0)
    deviations = torch.sqrt(shares * (1 - shares) + _LEVEL_VARIANCE_FLOOR)
    size, best = ((member_shares - shares) / deviations).max(0)

    level = _value_text(schema, place, float(levels[best]))
    words = f"{level} in {member_shares[best]:.0%} (overall {shares[best]:.0%})"
    return _Difference(size=float(size), place=place, words=words)


def _value_text(schema: Schema, place: int, value: float) -> str:
    """A raw value as the user would write it."""
    spelled = in_words(schema, place, value)
    if isinstance(spelled, str):
        return display_name(spelled, _MAX_VALUE_LENGTH)
    if schema.sources[place].kind == "date":  # A year takes no thousands separator.
        return f"{spelled:.10g}"
    return f"{spelled:,.10g}"
