"""K-SVD in which each atom is the best match of about equally many rows."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.coders import Coder
from cdl_lightning.dictionary.ksvd import ksvd_step

# The last passes move no atom away, so that all settle.
_SETTLING = 2


def balanced_passes(
    x: Tensor,
    mask: Tensor | None,
    atoms: Tensor,
    coder: Coder,
    n_iter: int,
    rng: np.random.Generator,
) -> Iterator[tuple[Tensor, float]]:
    """The atoms after each pass, and the relative error with which it coded the rows.

    An atom that leads under half of its share of the rows is only a correction to others, and
    means little. It starts again from a row whose atom leads too many.
    """
    share = len(x) / len(atoms)
    for done in range(n_iter):
        if done < n_iter - _SETTLING:
            leaders = (
                torch.cat([(part @ atoms.T).argmax(1) for part in x.split(2048)]).cpu().numpy()
            )
            counts = np.bincount(leaders, minlength=len(atoms))
            crowding = (counts[leaders] - share).clip(0) * x.any(1).cpu().numpy()
            weak = np.flatnonzero(counts < share / 2)[: np.count_nonzero(crowding)]
            if len(weak):
                rows = rng.choice(len(x), len(weak), replace=False, p=crowding / crowding.sum())
                atoms = atoms.index_put((torch.from_numpy(weak),), unit_rows(x[rows]))
        atoms, _, _, error = ksvd_step(x, atoms, coder, mask)
        yield atoms, error**0.5 / max(float(x.norm()), 1e-30)
