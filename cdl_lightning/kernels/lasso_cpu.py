"""The driver of the lasso's path: it shares blocks of rows among the threads."""

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.kernels import homotopy, products, threads
from cdl_lightning.kernels.omp_cpu import MAX_GRAM_BYTES
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.simd import BYTES


def lasso(
    signals: Tensor,
    dictionary: Tensor,
    mask: Tensor | None,
    alpha: float,
    non_negative: bool,
    max_iter: int,
) -> tuple[Codes, int]:
    """The codes, and the number of rows that did not converge."""
    atoms, (n_atoms, n_features) = dictionary.numpy(), dictionary.shape
    width, dtype, panels = min(n_atoms, n_features), atoms.dtype, products.pack(atoms)
    # A path takes some tens of atoms, so a few rows need fewer products than a Gram matrix has.
    pays = (
        mask is None
        and n_atoms**2 * dtype.itemsize <= MAX_GRAM_BYTES
        and 200 * len(signals) > n_atoms
    )
    gram = products.gram(atoms, panels) if pays else None
    settings = (alpha, bool(non_negative), max_iter, rounding_noise(dictionary))
    failures: list[int] = []

    def code(rows: Tensor, seen: Tensor | None) -> Codes:
        x = rows.numpy()
        visible = x[:0] if seen is None else seen.to(rows).contiguous().numpy()
        indices, values = np.zeros((len(x), width), np.int64), np.zeros((len(x), width), dtype)
        grain = max(1, min(products.BLOCK_ROWS, len(x) // (4 * threads.count())))

        def work(spans: threads.Spans) -> None:
            block, wide = (
                products.scratch(grain, n_atoms, dtype),
                products.scratch(3, n_atoms, dtype),
            )
            block[:, -BYTES // dtype.itemsize :] = 0
            table = products.scratch(width, n_atoms, dtype) if gram is None else gram
            slim, factor = np.empty((4, width)), np.empty((width, width))
            scratch = (
                wide,
                slim,
                factor,
                np.empty(width, np.int64),
                np.empty((1, n_features), dtype),
            )
            for start, stop in spans:
                products.correlate(x, np.arange(start, stop), panels, 0, block)
                given = (block, table, gram is not None, atoms, visible[start:stop], *settings)
                failures.append(
                    homotopy.code_block(*given, *scratch, indices[start:stop], values[start:stop])
                )

        threads.share(work, len(x), grain, cost=len(x) * (atoms.size + 200 * n_atoms))
        return Codes(torch.from_numpy(indices), torch.from_numpy(values), n_atoms)

    return in_chunks(code, signals, mask, width), sum(failures)
