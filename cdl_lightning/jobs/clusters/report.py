"""The report's sections on clusters: a map of the rows, and what is particular to each cluster."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from numpy import ndarray
from scipy.spatial.distance import cdist
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.labels import UNLABELLED
from cdl_lightning.data.rows import Rows
from cdl_lightning.data.schema import IgnoredColumn, Schema
from cdl_lightning.data.statistics import principal_axes
from cdl_lightning.jobs.clusters.head import Clusters
from cdl_lightning.jobs.clusters.profiles import describe_differences, describe_ignored
from cdl_lightning.jobs.features.report import examples
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, figure_grid
from cdl_lightning.report.summary import Html, Section, html_table

# The clusters are described from a sample of this many rows, or of so many sequences.
_SAMPLED_ROWS = 4000
_SAMPLED_SEQUENCES = 1200
# Rows are mapped, and judged typical, by this many principal components of their features.
_N_COMPONENTS = 50

_MAPPED_ROWS = 1200
_MAX_PERPLEXITY = 30
_TSNE_STEPS = 400
# A cluster's number takes this share of the map's side. Only the largest clusters have one.
_NUMBER_SIZE = 0.04
_MAX_NUMBERED_CLUSTERS = 40
# No point is within this share of the side from the middle of a number.
_NUMBER_CLEARANCE = 0.7 * _NUMBER_SIZE

_MAX_LISTED_CLUSTERS = 100
_MAX_PLOTTED_CLUSTERS = 24
_TYPICAL_IMAGES = 8
_TYPICAL_ROWS = 3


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
    """Write each number in the nearest free spot, with a line to its cluster, to hide no point."""
    axis = np.arange(-_NUMBER_SIZE, 1 + 2 * _NUMBER_SIZE, _NUMBER_SIZE)
    spots = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    is_free = cdist(spots, positions, "chebyshev").min(1) > _NUMBER_CLEARANCE
    line = {"arrowstyle": "-", "color": "0.4", "lw": 0.6, "shrinkA": 0, "shrinkB": 0}
    for cluster in np.unique(labels)[:_MAX_NUMBERED_CLUSTERS]:
        members = positions[labels == cluster]
        distances_to_median = np.abs(members - np.median(members, 0)).sum(1)
        middle = members[distances_to_median.argmin()]
        distances_to_spots = np.linalg.norm(spots - middle, axis=1)
        spot = np.where(is_free, distances_to_spots, np.inf).argmin()
        is_free[spot] = False
        panel.annotate(
            str(cluster), middle, spots[spot], ha="center", va="center", size=9, arrowprops=line
        )


def _cluster_table(model: Model, dataset: Dataset, sample: _Sample) -> str:
    """An HTML table with each cluster's size, how its columns differ, and its typical rows."""
    sizes = model.summary["chosen"]["cluster_sizes"]
    describes_columns = _has_readable_columns(model, dataset)
    header = ["cluster", "rows", "share"]
    if describes_columns:
        header.append("how it differs")
    ignored = _columns_to_show(dataset)
    header += [column.name for column in ignored]
    header.append("typical rows")

    lines = []
    for cluster in sample.listed_clusters():
        cells = [cluster, f"{sizes[cluster]:,}", f"{sizes[cluster] / sum(sizes):.0%}"]
        if describes_columns:
            cells.append(describe_differences(model.schema, sample.raw, sample.labels == cluster))
        members = sample.rows.index[sample.labels == cluster]
        cells += [describe_ignored(column, members) for column in ignored]
        cells.append(_typical_rows(model.schema, dataset, sample, cluster))
        lines.append(cells)
    return html_table(header, lines)


def _columns_to_show(dataset: Dataset) -> list[IgnoredColumn]:
    """The columns that had no part in the clusters, and so can judge them, such as churn."""
    columns = list(dataset.ignored)
    if dataset.classes is not None:
        targets = dataset.rows.all_targets
        values = np.where(targets == UNLABELLED, np.nan, targets)
        name = dataset.schema.label_column or "label"
        columns.append(IgnoredColumn(name, values, levels=tuple(map(str, dataset.classes))))
    return columns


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
