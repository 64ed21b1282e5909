"""Cautious values for a greedy code, from which atoms learn better than from least squares.

Least squares lets similar atoms correct one another, so atoms that learn from it come to depend on
that. Here the support stays, but each atom in turn takes only a share of its product with the
residual, and is never refitted:

    z_k = relaxation * (r . d_k),    r -= z_k d_k

Atoms that learn from these values also serve matching pursuit, which is how SAELens encodes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from cdl_lightning.coders import OMP, Coder, ShortlistOMP, sparsity_of
from cdl_lightning.dictionary.update import CodedRows

# On distilgpt2's activations, 0.55 and 0.85 both leave a larger error, with OMP too.
_RELAXATION = 0.7
# Shorter codes gain little or nothing, and the cautious values add a quarter to their time.
_MIN_SPARSITY = 16
# A CPU works on so many entries of the rows at once, which stay in its cache for all slots.
_CACHED_ENTRIES = 2**17


def relaxation_pays(coder: Coder) -> bool:
    """Whether the coder fits many greedily chosen atoms by least squares."""
    return type(coder) in (OMP, ShortlistOMP) and (sparsity_of(coder) or 0) >= _MIN_SPARSITY


def relaxed(rows: CodedRows, atoms: Tensor) -> CodedRows:
    """The rows with their least-squares values moved to the cautious ones.

    A row's values move only as far as doubles its squared error. So atoms that fit their rows
    exactly stay where they are.
    """
    codes = replace(rows.codes, values=_cautious_values(rows, atoms))
    # The least-squares residual is orthogonal to this change, so their squares add up.
    change = codes.residual(rows.x, rows.mask, atoms).sub_(rows.residual)
    added_errors = torch.linalg.vector_norm(change, dim=1).square()
    squared_shares = torch.where(added_errors > rows.errors, rows.errors / added_errors, 1)
    shares = squared_shares.sqrt()[:, None]
    return replace(
        rows,
        codes=replace(codes, values=rows.codes.values.lerp(codes.values, shares)),
        residual=change.mul_(shares).add_(rows.residual),
    )


def _cautious_values(rows: CodedRows, atoms: Tensor) -> Tensor:
    chunk_size = _CACHED_ENTRIES // atoms.shape[1] if atoms.is_cpu else len(rows.x)
    chunk_size = max(1, chunk_size)
    values = torch.empty_like(rows.codes.values)
    for start in range(0, len(values), chunk_size):
        chunk = slice(start, start + chunk_size)
        values[chunk] = _take_atoms_in_turn(rows[chunk], atoms)
    return values


def _take_atoms_in_turn(rows: CodedRows, atoms: Tensor) -> Tensor:
    """The cautious values, in the order in which the coder chose. No value changes its sign."""
    residual = rows.x.clone()
    values = []
    for indices, signs in zip(rows.codes.indices.T, rows.codes.values.sign().T, strict=True):
        chosen = atoms.index_select(0, indices)
        products = torch.linalg.vecdot(residual, chosen)
        if rows.mask is not None:  # Only the atom's observed part counts, which is shorter than 1.
            chosen *= rows.mask
            products /= chosen.square().sum(1).clamp_min(torch.finfo(atoms.dtype).eps)
        value = _RELAXATION * signs * (signs * products).relu()
        residual.addcmul_(value[:, None], chosen, value=-1)
        values.append(value)
    return torch.stack(values, 1)
