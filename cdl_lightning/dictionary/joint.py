"""Learning atoms from groups of signals, each of which shares one support."""

import math

import numpy as np
from torch import Tensor

from cdl_lightning.coders import Coder
from cdl_lightning.coders.simultaneous import InGroups
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.minibatch import MiniBatchLearner, Refinement, mini_batch_size


def refine_jointly(
    atoms: Tensor,
    coder: Coder,
    rows: Rows,
    n_signals: int,
    settings: Refinement,
    rng: np.random.Generator,
) -> Tensor:
    """The atoms after ``settings.n_iter`` passes, whose batches hold whole groups.

    Args:
        atoms: The unit atoms to start from.
        coder: One that ``takes_groups``.
        rows: The signals of one group after another.
        n_signals: The size of a group.
        settings: How the atoms are updated.
        rng: The source of the groups' order.
    """
    learner = MiniBatchLearner(InGroups(coder, n_signals), settings, n_rows=len(rows))
    positions = np.arange(len(rows)).reshape(-1, n_signals)
    # A group chooses atoms only once, so a batch needs as many groups as it would need rows.
    n_batches = math.ceil(len(positions) / mini_batch_size(len(atoms)))
    for _ in range(settings.n_iter):
        for batch in np.array_split(rng.permutation(positions), n_batches):
            atoms = learner.update(atoms, *rows[batch.ravel()].load(atoms)).atoms
    return atoms
