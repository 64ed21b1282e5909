"""The report's section on sequences: the atoms that tell each class apart, in real examples."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.rows import Masked
from cdl_lightning.jobs.sequences.head import SequenceHead, unbroken
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.summary import Section, shown

_CLASSES, _ATOMS = 12, 2


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    head, atoms = model.require(SequenceHead), model.atoms
    rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), 600)
    (x, mask), targets = rows.load(), torch.from_numpy(rows.targets)
    strengths = head.features(x, mask)[0].unflatten(1, (-1, 3))[:, :, 2]
    strengths = (strengths - strengths.mean(0)) / (strengths.std(0) + 1e-3)
    classes = targets.unique()[:_CLASSES].tolist()
    widths = [1, 2.5] * _ATOMS
    figure, panels = figure_grid(len(classes) * len(widths), len(widths), 1.3, width_ratios=widths)
    for group, row in zip(classes, panels.reshape(len(classes), _ATOMS, 2), strict=True):
        own = (targets == group).nonzero()[:, 0]
        row[0, 0].set_ylabel(shown(head.classes[group], 14), parse_math=False)
        strongest = strengths[own].mean(0).topk(_ATOMS).indices.tolist()
        for atom, pair in zip(strongest, row, strict=True):
            typical = int(own[strengths[own, atom].argsort()[3 * len(own) // 4]])
            _draw(head, atoms, atom, rows[np.array([typical])].load(), pair)
    text = "Each atom is strongest in its class. Beside it, its best match in a sample is marked."
    yield "What tells each class apart", text, figure


def _draw(head: SequenceHead, atoms: Tensor, atom: int, sample: Masked, panels: Any) -> None:
    (x, mask), (left, right) = sample, panels
    scale, n_dilations = atom * len(head.whitening) // len(atoms), len(head.dilations)
    signal, (length,) = unbroken(head, x, mask)
    windows = head.windows(*head.standardised(x, mask), (torch.arange(length)[None] + 0.5) / length)
    responses = windows[scale] @ head.filters(atoms).flatten(0, 1)[atom]
    middle, dilation = int(responses.abs().argmax()), int(head.dilations[scale % n_dilations])
    shape = atoms[atom].float() @ torch.linalg.pinv(head.whitening[scale], rtol=1e-4)
    shape = shape.view(-1, head.n_taps) * responses[middle].sign()
    reach = head.n_taps // 2 * dilation
    for panel, values in ((left, shape), (right, signal[0, :, :length])):
        if len(values) > 6:
            panel.imshow(values, aspect="auto", origin="lower", cmap="Blues")
        else:
            panel.plot(values.T, color=BLUE if len(values) == 1 else None, lw=1)
        panel.set_yticks([])
    left.set_xticks([])
    left.set_title(f"{2 * reach + 1} steps{', as changes' * (scale >= n_dilations)}", size=8)
    right.axvspan(max(middle - reach, 0), min(middle + reach, length - 1), color=ORANGE, alpha=0.25)
