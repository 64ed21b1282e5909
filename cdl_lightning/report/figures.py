"""Pictures of a model. Each is a matplotlib figure, made without touching pyplot's state."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis, XAxis
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from numpy import ndarray

from cdl_lightning.dictionary.coherence import coherence, welch_bound
from cdl_lightning.model import pictures
from cdl_lightning.model.body import UserInput
from cdl_lightning.model.heads import ScoringHead
from cdl_lightning.model.model import Model
from cdl_lightning.report.summary import display_name

Curves = Mapping[str, Sequence[tuple[int, float]]]
"""For each name, its points as (step, value)."""

BLUE = "#2166ac"
ORANGE = "#d6604d"

# All sizes of figures and panels are in inches.
_FIGURE_WIDTH = 9.0
_FIGURE_MARGIN = 0.4
_TICK_FONT_SIZE = 9
# An axis is taken to cover this share of its figure's width or height.
_AXIS_SHARE_OF_FIGURE = 0.65
# A tick's name needs this much space along a horizontal axis, on which it may slant, or along a
# vertical one.
_INCHES_PER_X_TICK = 0.19
_INCHES_PER_Y_TICK = 0.14
_INCHES_PER_CHARACTER = 0.09

_MOST_ATOMS_AS_IMAGES = 160
_IMAGES_ACROSS = 16
_MOST_ATOMS_AS_PROFILES = 60
MOST_ATOMS_IN_MATRIX = 256
# The colours of signed values saturate at this quantile of their sizes.
_SATURATION_QUANTILE = 0.995
# A curve with fewer points than this has a marker on each.
_FEWEST_UNMARKED_POINTS = 40
# A confusion matrix prints its counts up to so many classes, and in large type up to so many.
_MOST_CLASSES_WITH_COUNTS = 40
_MOST_CLASSES_IN_LARGE_TYPE = 15


class _StagePanel(NamedTuple):
    """The labels of one stage's panel, and the names of its curves."""

    title: str
    x_label: str
    y_label: str
    training_curve: str
    held_out_curve: str = ""


_STAGE_PANELS = (
    _StagePanel("Pretraining", "step", "loss", "train_loss", held_out_curve="val_loss"),
    _StagePanel("K-SVD", "pass", "relative error", "refinement_error"),
    _StagePanel("Contrast", "step", "loss", "contrast_loss"),
)


def atoms_figure(model: Model, x: UserInput = None) -> Figure:
    """The atoms as images if the rows are images, or else as a heat map over the columns.

    Args:
        model: The trained model.
        x: Raw rows. An atom of edge directions has no pixels, and is pictured by its closest rows.
    """
    atom_indices = pictures.atoms_to_show(model, _MOST_ATOMS_AS_IMAGES)
    images_across = min(len(atom_indices), _IMAGES_ACROSS)
    mosaic = pictures.atom_mosaic(model, atom_indices, x, images_across)
    if mosaic is None:
        return _atom_profiles_figure(model)

    figure, panel = _one_panel(height=min(12, _FIGURE_WIDTH * mosaic.shape[0] / mosaic.shape[1]))
    panel.imshow(mosaic, interpolation="nearest")
    panel.axis("off")
    return figure


def _atom_profiles_figure(model: Model) -> Figure:
    """A heat map with a row for each atom, and the input's columns across."""
    atom_indices = pictures.atoms_to_show(model, _MOST_ATOMS_AS_PROFILES)
    profiles = pictures.atom_profiles(model, atom_indices)
    figure, panel = _one_panel(height=2.4 + min(0.08 * len(atom_indices), 4))
    _draw_heat_map(panel, profiles, "weight, after preprocessing", signed=True)

    column_names = model.schema.columns
    if column_names and model.preprocessor.keeps_columns:
        # A category becomes several features, and is named at the first of them.
        places, first_features = np.unique(model.preprocessor.sources, return_index=True)
        _name_ticks(panel.xaxis, first_features, [column_names[place] for place in places])
    else:
        panel.set_xlabel("feature")
    _label_atom_axis(panel.yaxis, model, atom_indices)
    return figure


def curves_figure(curves: Curves, model: Model | None = None) -> Figure:
    """A panel for the loss or the error of each stage that ran.

    Args:
        curves: The ``curves`` of a fitted module.
        model: Its model. With it, the labels say what that kind of model learns, and from what.
    """
    samples = "rows" if model is None else training_unit(model)
    stages = [
        stage
        for stage in _STAGE_PANELS
        if curves.get(stage.training_curve) or curves.get(stage.held_out_curve)
    ]
    n_panels = max(len(stages), 1)
    figure, panels = figure_grid(n_panels, across=n_panels, height=2.6)
    for panel, stage in zip(panels, stages, strict=False):
        _draw_curve(panel, curves.get(stage.training_curve), f"training {samples}", BLUE)
        _draw_curve(panel, curves.get(stage.held_out_curve), f"held-out {samples}", ORANGE)
        panel.set(title=_stage_title(stage, model), xlabel=stage.x_label, ylabel=stage.y_label)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend(frameon=False)
        if stage.training_curve == "refinement_error":  # A relative error is shown from zero up.
            _, top = panel.get_ylim()
            panel.set_ylim(0, max(top, 0.01))
    return figure


def training_unit(model: Model) -> str:
    """What the model learned from, in the plural. Its summary's ``training_rows`` counts these."""
    if model.input_kind != "recording":
        return model.input_kind
    return "windows" if model.task == "detect" else "steps"


def _stage_title(stage: _StagePanel, model: Model | None) -> str:
    """A table's classifier has no atoms to contrast, and that stage weighs its columns instead."""
    if stage.training_curve == "contrast_loss" and model is not None and model.dictionary is None:
        return "Column weights"
    return stage.title


def _draw_curve(
    panel: Axes, points: Sequence[tuple[int, float]] | None, label: str, colour: str
) -> None:
    if not points:
        return
    steps, values = np.transpose(points)
    marker = "o" if len(points) < _FEWEST_UNMARKED_POINTS else None
    panel.plot(steps, values, color=colour, label=label, marker=marker, markersize=3)


def coherence_figure(model: Model) -> Figure:
    """The absolute cosines between the model's atoms, as a matrix and as a histogram.

    Args:
        model: The trained model.
    """
    atom_indices = pictures.atoms_to_show(model, MOST_ATOMS_IN_MATRIX)
    atoms = model.atoms
    cosines = (atoms[atom_indices] @ atoms[atom_indices].T).abs().numpy()
    figure, (matrix, histogram) = figure_grid(2, across=2, height=3.2)

    _draw_heat_map(matrix, cosines, "|cosine|")
    matrix.set(xlabel="atom", ylabel="atom")

    cosines_of_pairs = cosines[np.triu_indices(len(atom_indices), 1)]
    histogram.hist(cosines_of_pairs, bins=50, range=(0, 1), color=BLUE)
    largest_cosine = coherence(atoms)
    bound = welch_bound(*atoms.shape)
    histogram.axvline(largest_cosine, color=ORANGE, label=f"mutual coherence {largest_cosine:.3f}")
    histogram.axvline(bound, color="grey", linestyle=":", label=f"Welch bound {bound:.3f}")
    histogram.set(xlabel="|cosine|", ylabel="pairs of atoms")
    histogram.legend(frameon=False)
    return figure


def usage_figure(model: Model, x: UserInput, y: UserInput = None) -> Figure:
    """The share of the rows that use each atom.

    Args:
        model: The trained model.
        x: Raw rows.
        y: Their labels. With them, the shares are shown for each class.
    """
    atom_indices = pictures.atoms_to_show(model, MOST_ATOMS_IN_MATRIX)
    is_used = (model.encode(x).to_dense()[:, atom_indices] != 0).numpy()
    if y is None:
        figure, panel = _one_panel(height=2.6)
        falling_shares = np.sort(is_used.mean(0))[::-1]
        panel.stairs(falling_shares, fill=True, color=BLUE)
        panel.set(xlabel="atoms, most used first", ylabel="share of rows")
        return figure

    classes, targets = np.unique(np.asarray(y), return_inverse=True)
    shares = np.stack([is_used[targets == target].mean(0) for target in range(len(classes))])
    figure, panel = _one_panel(height=1.8 + min(0.16 * len(classes), 5))
    _draw_heat_map(panel, shares, "share of rows")
    _name_ticks(panel.yaxis, np.arange(len(classes)), classes.tolist())
    _label_atom_axis(panel.xaxis, model, atom_indices)
    panel.set_ylabel("class of the row")
    return figure


def confusion_figure(model: Model) -> Figure:
    """True against predicted classes, on the rows that were held out from the model's training.

    Args:
        model: A trained classifier.
    """
    counts = _held_out_array(model, "confusion")
    assert model.classes is not None
    n_classes = len(counts)
    side = float(np.clip(2.6 + 0.3 * n_classes, 4, 8))
    figure, panel = _one_panel(height=side, width=side + 1)
    _draw_heat_map(panel, counts, "rows")
    if n_classes <= _MOST_CLASSES_WITH_COUNTS:
        _print_counts(panel, counts)
    for axis in (panel.xaxis, panel.yaxis):
        _name_ticks(axis, np.arange(n_classes), model.classes.tolist())
    panel.set(xlabel="predicted", ylabel="true")
    return figure


def _print_counts(panel: Axes, counts: ndarray) -> None:
    """Print each non-zero count in its cell of the heat map, in white where the cell is dark."""
    font_size = 10 if len(counts) <= _MOST_CLASSES_IN_LARGE_TYPE else 7
    for row, column in np.argwhere(counts):
        count = counts[row, column]
        colour = "white" if count > counts.max() / 2 else "black"
        panel.text(column, row, count, ha="center", va="center", color=colour, size=font_size)


def scores_figure(model: Model) -> Figure:
    """A histogram of a detector's out-of-bag scores of its training rows, and its threshold.

    Args:
        model: A trained detector.
    """
    counts = _held_out_array(model, "score_counts")
    edges = _held_out_array(model, "score_edges")
    threshold = model.require(ScoringHead).threshold
    figure, panel = _one_panel(height=3.0)
    panel.stairs(counts, edges, fill=True, color=BLUE)
    panel.axvline(threshold, color=ORANGE, label=f"threshold {threshold:.3g}")
    panel.set(xlabel="anomaly score", ylabel="rows", yscale="symlog")
    panel.legend(frameon=False)
    return figure


def _held_out_array(model: Model, name: str) -> ndarray:
    """An array that the fit measured on held-out rows; an error if this model has none."""
    held_out = model.summary.get("held_out") or {}
    if name not in held_out:
        raise ValueError(f"this model ({model.task}) holds no {name.replace('_', ' ')} of its rows")
    return np.array(held_out[name])


def figure_grid(
    count: int,
    across: int,
    height: float,
    width: float = _FIGURE_WIDTH,
    *,
    sharex: bool = False,
    width_ratios: Sequence[float] | None = None,
) -> tuple[Figure, ndarray]:
    """A figure in the report's style, and a flat array of its panels, row by row.

    Args:
        count: The number of panels.
        across: The number of panels in a row.
        height: The height of a row, in inches.
        width: The width of the figure, in inches.
        sharex: Whether all panels have one horizontal axis.
        width_ratios: The relative widths of the panels in a row; by default they are equal.
    """
    n_rows = math.ceil(count / across)
    figure = Figure(figsize=(width, _FIGURE_MARGIN + n_rows * height), layout="constrained")
    grid = figure.subplots(n_rows, across, squeeze=False, sharex=sharex, width_ratios=width_ratios)
    panels = grid.ravel()
    for number, panel in enumerate(panels):
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=_TICK_FONT_SIZE)
        panel.set_visible(number < count)
    return figure, panels[:count]


def _one_panel(height: float, width: float = _FIGURE_WIDTH) -> tuple[Figure, Axes]:
    figure, (panel,) = figure_grid(1, across=1, height=height, width=width)
    return figure, panel


def _draw_heat_map(panel: Axes, values: ndarray, label: str, signed: bool = False) -> None:
    """Draw a matrix and its colour bar: from blue to red if ``signed``, else from white to blue."""
    if signed:
        colour_map = "RdBu_r"
        limit = _colour_limit(values, _SATURATION_QUANTILE)
        lowest = -limit
    else:
        colour_map = "Blues"
        limit = _colour_limit(values, quantile=1)
        lowest = 0
    image = panel.imshow(
        values, cmap=colour_map, vmin=lowest, vmax=limit, aspect="auto", interpolation="nearest"
    )
    panel.figure.colorbar(image, ax=panel, label=label, pad=0.02, fraction=0.04)


def _colour_limit(values: ndarray, quantile: float) -> float:
    """That quantile of the values' sizes; or 1 if it is zero, since a scale needs a range."""
    return float(np.quantile(np.abs(values), quantile)) or 1.0


def _label_atom_axis(axis: Axis, model: Model, atom_indices: ndarray) -> None:
    """Name each class in the middle of its atoms; or if the atoms have no classes, number them."""
    atom_groups = None if model.head is None else model.head.atom_groups()
    if atom_groups is None or model.classes is None:
        axis.set_major_locator(MaxNLocator(integer=True))
        axis.set_label_text("atom")
        return
    axis.set_label_text("atoms, by their class")
    class_numbers, atom_counts = np.unique(atom_groups[atom_indices], return_counts=True)
    middles = atom_counts.cumsum() - (atom_counts + 1) / 2
    _name_ticks(axis, middles, model.classes[class_numbers].tolist())


def _name_ticks(axis: Axis, positions: ndarray, names: Sequence[object]) -> None:
    """Put names at rising positions on an axis. Crowded ones are skipped, and long ones slant.

    The names are users' text, so a dollar sign in them does not start mathematics.
    """
    is_horizontal = isinstance(axis, XAxis)
    assert isinstance(axis.figure, Figure)
    figure_width, figure_height = axis.figure.get_size_inches()
    if is_horizontal:
        axis_inches = _AXIS_SHARE_OF_FIGURE * figure_width
        inches_per_tick = _INCHES_PER_X_TICK
    else:
        axis_inches = _AXIS_SHARE_OF_FIGURE * figure_height
        inches_per_tick = _INCHES_PER_Y_TICK
    axis_span = np.ptp(axis.get_view_interval())

    ticks = [0]
    for index, position in enumerate(positions):
        distance = abs(position - positions[ticks[-1]])
        if distance * axis_inches > inches_per_tick * axis_span:
            ticks.append(index)
    labels = [display_name(name) for name in names]
    tick_labels = [labels[index] for index in ticks]
    axis.set_ticks(positions[ticks], tick_labels, parse_math=False, fontsize=_TICK_FONT_SIZE)

    narrowest_gap = np.diff(positions[ticks]).min(initial=axis_span) / axis_span * axis_inches
    longest_label = _INCHES_PER_CHARACTER * max(map(len, labels))
    if is_horizontal and longest_label > narrowest_gap:
        for label in axis.get_ticklabels():
            label.set(rotation=55, horizontalalignment="right", rotation_mode="anchor")
