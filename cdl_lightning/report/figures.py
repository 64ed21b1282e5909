"""Each function returns a matplotlib figure, and leaves pyplot's state alone."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from cdl_lightning.dictionary.coherence import coherence, welch_bound
from cdl_lightning.model import pictures
from cdl_lightning.model.heads import ScoringHead
from cdl_lightning.model.model import Model
from cdl_lightning.report.summary import shown

BLUE, ORANGE = "#2166ac", "#d6604d"
_WIDTH, _MOST_TICKS = 9.0, 40
_STAGES = (
    ({"title": "Pretraining", "xlabel": "step", "ylabel": "loss"}, ("train_loss", "val_loss")),
    ({"title": "K-SVD", "xlabel": "pass", "ylabel": "relative error"}, ("refinement_error",)),
    ({"title": "Contrast", "xlabel": "step", "ylabel": "loss"}, ("contrast_loss",)),
)


def figure_grid(
    count: int, across: int, height: float, width: float = _WIDTH, **settings: Any
) -> tuple[Figure, Any]:
    """``count`` panels, in rows of this height."""
    down = math.ceil(count / across)
    figure = Figure(figsize=(width, 0.4 + down * height), layout="constrained")
    panels = figure.subplots(down, across, squeeze=False, **settings).ravel()
    for number, panel in enumerate(panels):
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(labelsize=9)
        panel.set_visible(number < count)
    return figure, panels[:count]


def _name_ticks(axis: Any, places: Any, names: Sequence[Any]) -> None:
    """Users' names stay text: a dollar sign does not start mathematics."""
    is_across, span = axis.axis_name == "x", np.ptp(axis.get_view_interval())
    inches = 0.65 * axis.figure.get_size_inches()[int(not is_across)]
    kept, labels = [0], [shown(name) for name in names]
    for number, place in enumerate(places):  # Each needs room for a line of text.
        if abs(place - places[kept[-1]]) * inches > (0.19 if is_across else 0.14) * span:
            kept.append(number)
    room = np.diff(np.asarray(places)[kept]).min(initial=span) / span * inches
    turn = is_across and 0.09 * max(map(len, labels)) > room
    slant = {"rotation": 55, "ha": "right", "rotation_mode": "anchor"} if turn else {}
    axis.set_ticks(places[kept], [labels[k] for k in kept], parse_math=False, fontsize=9, **slant)


def _name_groups(axis: Any, model: Model, chosen: np.ndarray) -> None:
    """One tick in the middle of each class's atoms."""
    atom_groups = None if model.head is None else model.head.atom_groups()
    if atom_groups is not None and model.classes is not None:
        groups, sizes = np.unique(atom_groups[chosen], return_counts=True)
        _name_ticks(axis, sizes.cumsum() - (sizes + 1) / 2, model.classes[groups].tolist())
    else:
        axis.set_major_locator(MaxNLocator(integer=True))


def _heat(panel: Axes, values: np.ndarray, meaning: str, signed: bool = False) -> None:
    top = float(np.quantile(np.abs(values), 0.995 if signed else 1)) or 1.0
    colours = {"cmap": "RdBu_r", "vmin": -top} if signed else {"cmap": "Blues", "vmin": 0}
    image = panel.imshow(values, aspect="auto", interpolation="nearest", vmax=top, **colours)  # type: ignore[arg-type]
    panel.figure.colorbar(image, ax=panel, label=meaning, pad=0.02, fraction=0.04)


def atoms_figure(model: Model, x: Any = None) -> Figure:
    """Atoms as images if the rows are images, or else against the column names.

    Atoms of edge directions are pictured by the closest of the raw rows ``x``.
    """
    chosen = pictures.some_atoms(model, 160)
    across = min(len(chosen), 16)
    mosaic = pictures.atom_mosaic(model, chosen, x, across)
    if mosaic is not None:
        figure, (panel,) = figure_grid(1, 1, min(12, _WIDTH * mosaic.shape[0] / mosaic.shape[1]))
        panel.imshow(mosaic, interpolation="nearest")
        panel.axis("off")
        return figure
    chosen = pictures.some_atoms(model, 60)
    profiles = pictures.atom_profiles(model, chosen)
    figure, (panel,) = figure_grid(1, 1, 2.4 + min(0.08 * len(chosen), 4))
    _heat(panel, profiles, "weight, after preprocessing", signed=True)
    if (columns := model.schema.columns) and model.preprocessor.keeps_columns:
        places, first = np.unique(model.preprocessor.sources, return_index=True)
        _name_ticks(panel.xaxis, first, [columns[place] for place in places])
    else:
        panel.set_xlabel("feature")
    _name_groups(panel.yaxis, model, chosen)
    panel.set_ylabel("atom")
    return figure


def curves_figure(curves: Mapping[str, Sequence[tuple[int, float]]]) -> Figure:
    """The loss or error of each stage, from ``module.curves``."""
    stages = [stage for stage in _STAGES if any(curves.get(name) for name in stage[1])]
    figure, panels = figure_grid(len(stages) or 1, len(stages) or 1, 2.6)
    for panel, (labels, names) in zip(panels, stages, strict=False):
        kinds = ("training rows", BLUE), ("held-out rows", ORANGE)
        for name, (rows, colour) in zip(names, kinds, strict=False):
            if points := curves.get(name):
                marker = "o" if len(points) < 40 else None
                panel.plot(*np.transpose(points), color=colour, label=rows, marker=marker, ms=3)
        panel.set(**labels)
        panel.xaxis.set_major_locator(MaxNLocator(integer=True))
        panel.legend(frameon=False)
        if "refinement_error" in names:
            panel.set_ylim(0, max(panel.get_ylim()[1], 0.01))
    return figure


def coherence_figure(model: Model) -> Figure:
    """The absolute cosines between atoms, as a matrix and as a histogram."""
    chosen = pictures.some_atoms(model, 256)
    atoms = model.atoms
    cosines = (atoms[chosen] @ atoms[chosen].T).abs().numpy()
    figure, (matrix, spread) = figure_grid(2, 2, 3.2)
    _heat(matrix, cosines, "|cosine|")
    matrix.set(xlabel="atom", ylabel="atom")
    spread.hist(cosines[np.triu_indices(len(chosen), 1)], bins=50, range=(0, 1), color=BLUE)
    largest, floor = coherence(atoms), welch_bound(*atoms.shape)
    spread.axvline(largest, color=ORANGE, label=f"mutual coherence {largest:.3f}")
    spread.axvline(floor, color="grey", linestyle=":", label=f"Welch bound {floor:.3f}")
    spread.set(xlabel="|cosine|", ylabel="pairs of atoms")
    spread.legend(frameon=False)
    return figure


def usage_figure(model: Model, x: Any, y: Any = None) -> Figure:
    """The share of each class's rows that use each atom; with no labels ``y``, of all rows."""
    chosen = pictures.some_atoms(model, 256)
    used = (model.encode(x).to_dense()[:, chosen] != 0).numpy()
    if y is None:
        figure, (panel,) = figure_grid(1, 1, 2.6)
        panel.stairs(np.sort(used.mean(0))[::-1], fill=True, color=BLUE)
        panel.set(xlabel="atoms, most used first", ylabel="share of rows")
        return figure
    classes, targets = np.unique(np.asarray(y), return_inverse=True)
    figure, (panel,) = figure_grid(1, 1, 1.8 + min(0.16 * len(classes), 5))
    shares = np.stack([used[targets == c].mean(0) for c in range(len(classes))])
    _heat(panel, shares, "share of rows")
    _name_ticks(panel.yaxis, np.arange(len(classes)), classes.tolist())
    _name_groups(panel.xaxis, model, chosen)
    panel.set(xlabel="atom", ylabel="class of the row")
    return figure


def confusion_figure(model: Model) -> Figure:
    """True against predicted classes, on the rows that were held out."""
    counts = np.array(_held_out(model, "confusion"))
    assert model.classes is not None
    side = float(np.clip(2.6 + 0.3 * len(counts), 4, 8))
    figure, (panel,) = figure_grid(1, 1, side, width=side + 1)
    _heat(panel, counts, "rows")
    for row, column in np.argwhere(counts) if len(counts) <= _MOST_TICKS else ():
        colour = "white" if counts[row, column] > counts.max() / 2 else "black"
        size = 10 if len(counts) <= 15 else 7
        panel.text(column, row, counts[row, column], ha="center", va="center", c=colour, size=size)
    for axis in (panel.xaxis, panel.yaxis):
        _name_ticks(axis, np.arange(len(counts)), model.classes.tolist())
    panel.set(xlabel="predicted", ylabel="true")
    return figure


def scores_figure(model: Model) -> Figure:
    """A detector's scores of its training rows, each held out, and its threshold."""
    figure, (panel,) = figure_grid(1, 1, 3.0)
    counts, edges = _held_out(model, "score_counts"), _held_out(model, "score_edges")
    panel.stairs(counts, edges, fill=True, color=BLUE)
    threshold = model.require(ScoringHead).threshold
    panel.axvline(threshold, color=ORANGE, label=f"threshold {threshold:.3g}")
    panel.set(xlabel="anomaly score", ylabel="rows", yscale="symlog")
    panel.legend(frameon=False)
    return figure


def _held_out(model: Model, name: str) -> Any:
    if name not in (model.summary.get("held_out") or {}):
        raise ValueError(f"this model ({model.task}) holds no {name.replace('_', ' ')} of its rows")
    return model.summary["held_out"][name]
