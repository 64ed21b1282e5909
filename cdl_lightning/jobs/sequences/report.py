"""The report's section on sequences: the atoms that tell each class apart, in real examples."""

from collections.abc import Iterator

import numpy as np
import torch
from matplotlib.axes import Axes

from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.jobs.sequences.head import SequenceHead, unbroken
from cdl_lightning.model.model import Model
from cdl_lightning.report.figures import BLUE, ORANGE, figure_grid
from cdl_lightning.report.shell import Section
from cdl_lightning.report.summary import shown

_CLASSES, _ATOMS = 12, 2


def sections(model: Model, dataset: Dataset) -> Iterator[Section]:
    head, atoms = model.require(SequenceHead), model.dictionary.atoms
    rows = dataset.rows.labelled().sample(numpy_stream(0, "report"), 600)
    (x, mask), targets = rows.load(), torch.from_numpy(rows.targets)
    strengths = head.features(atoms, x, mask)[0].unflatten(1, (-1, 3))[:, :, 2]
    strengths = (strengths - strengths.mean(0)) / (strengths.std(0) + 1e-3)
    classes = targets.unique()[:_CLASSES].tolist()
    figure, panels = figure_grid(
        len(classes) * 2 * _ATOMS, 2 * _ATOMS, 1.3, width_ratios=[1, 2.5] * _ATOMS
    )
    for group, row in zip(classes, panels.reshape(len(classes), _ATOMS, 2), strict=True):
        own = (targets == group).nonzero()[:, 0]
        row[0, 0].set_ylabel(shown(head.classes[group], 14), parse_math=False)
        for atom, pair in zip(
            strengths[own].mean(0).topk(_ATOMS).indices.tolist(), row, strict=True
        ):
            typical = int(own[strengths[own, atom].argsort()[3 * len(own) // 4]])
            _draw(head, atoms, atom, *rows[np.array([typical])].load(), *pair)
    text = (
        "Each atom is stronger in its class than in the others. Beside it is a sample of that "
        "class, with the atom's best match marked."
    )
    yield "What tells each class apart", text, figure


def _draw(
    head: SequenceHead,
    atoms: torch.Tensor,
    atom: int,
    x: torch.Tensor,
    mask: torch.Tensor | None,
    left: Axes,
    right: Axes,
) -> None:
    scale, n_dilations = int(head.groups[atom]), len(head.dilations)
    signal, (length,) = unbroken(head, x, mask)
    windows = head.windows(*head.standardised(x, mask), (torch.arange(length)[None] + 0.5) / length)
    responses = windows[scale] @ head.filters(atoms).flatten(0, 1)[atom]
    middle, dilation = int(responses.abs().argmax()), int(head.dilations[scale % n_dilations])
    shape = atoms[atom].float() @ torch.linalg.pinv(head.whitening[scale], rtol=1e-4)
    shape, reach = (
        shape.view(-1, head.n_taps) * responses[middle].sign(),
        head.n_taps // 2 * dilation,
    )
    for panel, values in ((left, shape), (right, signal[0, :, :length])):
        if len(values) > 6:
            panel.imshow(values, aspect="auto", origin="lower", cmap="Blues")
        else:
            panel.plot(values.T, color=BLUE if len(values) == 1 else None, lw=1)
        panel.set_yticks([])
    left.set_xticks([])
    left.set_title(f"{2 * reach + 1} steps{', as changes' * (scale >= n_dilations)}", size=8)
    right.axvspan(max(middle - reach, 0), min(middle + reach, length - 1), color=ORANGE, alpha=0.25)
