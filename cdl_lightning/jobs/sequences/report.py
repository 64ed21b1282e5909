"""The report's section on sequences: the atoms that tell each class apart, in real examples."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.axes import Axes
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.sequences.head import SequenceHead
from cdl_lightning.jobs.sequences.windows import MaskedSequences
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.summary import Section, display_name

_SAMPLED_SEQUENCES = 600
_MAX_CLASSES = 12
_ATOMS_PER_CLASS = 2
_MAX_LABEL_LENGTH = 14
# The relative widths of the panel of an atom and the panel of its example.
_PANEL_WIDTHS = [1, 2.5]
# More channels than this are drawn as an image, and not as lines.
_MAX_LINES = 6


class _Match(NamedTuple):
    """Where an atom responds most strongly in one sequence."""

    signal: Tensor
    """The standardised sequence, (channels, time)."""
    middle: int
    """The time step in the middle of the window."""
    sign: Tensor
    """The sign of the response."""


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    """One figure, with a row for each class: its strongest atoms, each beside an example."""
    head = model.require(SequenceHead)
    rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), _SAMPLED_SEQUENCES)
    targets = torch.from_numpy(rows.targets)
    strengths = torch.cat([head.features(*chunk.load()).strengths for chunk in rows.chunks()])
    strengths = (strengths - strengths.mean(0)) / (strengths.std(0) + 1e-3)

    classes = targets.unique()[:_MAX_CLASSES].tolist()
    widths = _PANEL_WIDTHS * _ATOMS_PER_CLASS
    figure, panels = figure_grid(len(classes) * len(widths), len(widths), 1.3, width_ratios=widths)
    panels_by_class = panels.reshape(len(classes), _ATOMS_PER_CLASS, 2)
    for target, panel_pairs in zip(classes, panels_by_class, strict=True):
        label = display_name(head.classes[target], _MAX_LABEL_LENGTH)
        panel_pairs[0, 0].set_ylabel(label, parse_math=False)
        is_member = targets == target
        _draw_class(head, rows[is_member.numpy()], strengths[is_member], panel_pairs)

    text = "Each atom is strongest in its class. Beside it, its best match in a sample is marked."
    yield "What tells each class apart", text, figure


def _draw_class(head: SequenceHead, rows: Rows, strengths: Tensor, panel_pairs: np.ndarray) -> None:
    """Draw the atoms with the highest mean of one class's ``strengths``, (rows, atoms).

    An atom's example is the sequence at the upper quartile of that atom's strength.
    """
    strongest_atoms = strengths.mean(0).topk(_ATOMS_PER_CLASS).indices.tolist()
    for atom, (atom_panel, example_panel) in zip(strongest_atoms, panel_pairs, strict=True):
        example = int(strengths[:, atom].argsort()[3 * len(rows) // 4])
        _draw_atom(head, atom, rows[example : example + 1], atom_panel, example_panel)


def _draw_atom(
    head: SequenceHead, atom: int, example: Rows, atom_panel: Axes, example_panel: Axes
) -> None:
    """Draw an atom as it looks before whitening, and mark its best match in the one example."""
    scale = atom * head.n_scales // len(head.atoms)
    n_dilations = len(head.dilations)
    reach = head.n_taps // 2 * int(head.dilations[scale % n_dilations])
    match = _best_match(head, atom, scale, example)

    unwhitened = head.atoms[atom].float() @ torch.linalg.pinv(head.whitening[scale], rtol=1e-4)
    _draw_channels(atom_panel, unwhitened.view(-1, head.n_taps) * match.sign)
    atom_panel.set_xticks([])
    title = f"{2 * reach + 1} steps"
    if scale >= n_dilations:  # It is a scale of the first difference.
        title += ", as changes"
    atom_panel.set_title(title, size=8)

    _draw_channels(example_panel, match.signal)
    first_step = max(match.middle - reach, 0)
    last_step = min(match.middle + reach, match.signal.shape[1] - 1)
    example_panel.axvspan(first_step, last_step, color=ORANGE, alpha=0.25)


def _best_match(head: SequenceHead, atom: int, scale: int, example: Rows) -> _Match:
    signals = head.signals(*example.load())
    length = int(signals.lengths[0])
    signal = signals.values[0, :, :length]
    sequence = MaskedSequences.of_rows(signal.T.reshape(1, -1), None, head.n_channels)
    every_step = (torch.arange(length)[None] + 0.5) / length
    windows = head.windows(sequence, every_step)[scale]
    responses = windows @ head.filters(head.atoms).flatten(0, 1)[atom]
    middle = int(responses.abs().argmax())
    return _Match(signal=signal, middle=middle, sign=responses[middle].sign())


def _draw_channels(panel: Axes, values: Tensor) -> None:
    """Draw (channels, time) as one line for each channel, or as an image if there are many."""
    if len(values) > _MAX_LINES:
        panel.imshow(values, aspect="auto", origin="lower", cmap="Blues")
    else:
        panel.plot(values.T, color=BLUE if len(values) == 1 else None, lw=1)
    panel.set_yticks([])
