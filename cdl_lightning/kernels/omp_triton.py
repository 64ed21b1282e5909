"""OMP in Triton: one program runs all of a row's steps, in the form of ``omp_gram``.

With a mask, or too many atoms for a Gram matrix, a chosen atom's products with the others are
computed on the spot. Set ``TRITON_INTERPRET=1`` before importing this to run it on a CPU.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import Rules, full_product, rounding_noise

_MAX_GRAM_ATOMS, _BASIS_ELEMENTS = 16_384, 2**27


@triton.jit
def _products_with(
    table: tl.tensor,
    visible: tl.tensor,
    atom: tl.tensor,
    columns: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    HAS_GRAM: tl.constexpr,
    FEATURES: tl.constexpr,
) -> tl.tensor:
    """``table`` is the Gram matrix, or else the atoms as columns."""
    if HAS_GRAM:
        total = tl.load(table + tl.cast(atom, tl.int64) * n + columns, mask=columns < n, other=0.0)
    else:
        total = tl.zeros(columns.shape, table.dtype.element_ty)
        for first in range(0, m, FEATURES):
            f = first + tl.arange(0, FEATURES)
            lines = table + f.to(tl.int64) * n
            own = tl.load(lines + atom, mask=f < m, other=0.0) * tl.load(
                visible + f, mask=f < m, other=0.0
            )
            inside = (f < m)[:, None] & (columns < n)[None, :]
            total += tl.sum(
                own[:, None] * tl.load(lines[:, None] + columns[None, :], mask=inside, other=0.0), 0
            )
    return total


@triton.jit(do_not_specialize=["n", "m", "sparsity"])  # A size of 1 must not become a constant.
def pursue(
    products: tl.tensor,
    table: tl.tensor,
    visible: tl.tensor,
    weights: tl.tensor,
    floors: tl.tensor,
    surplus: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    indices: tl.tensor,
    coordinates: tl.tensor,
    n: tl.tensor,
    m: tl.tensor,
    sparsity: tl.tensor,
    noise: tl.tensor,
    HAS_GRAM: tl.constexpr,
    SIGNED: tl.constexpr,
    ATOMS: tl.constexpr,
    FEATURES: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """``surplus`` is a row's energy above the tolerance; ``weights`` are inverse visible norms."""
    row = tl.program_id(0).to(tl.int64)
    products += row * n
    basis += row * sparsity * n
    factor += row * sparsity * sparsity
    floor, left, slots = tl.load(floors + row), tl.load(surplus + row), tl.arange(0, SLOTS)
    step = 0
    while (step < sparsity) & (left > 0):
        score, atom = floor, 0
        for first in range(0, n, ATOMS):
            columns = first + tl.arange(0, ATOMS)
            scores = tl.load(products + columns, mask=columns < n, other=0.0)
            if SIGNED:
                scores = tl.abs(scores)
            if not HAS_GRAM:
                scores *= tl.load(weights + row * n + columns, mask=columns < n, other=0.0)
            top = tl.max(scores, 0)
            atom = tl.where(top > score, first + tl.argmax(scores, 0), atom)
            score = tl.maximum(top, score)
        if HAS_GRAM:
            square = tl.load(table + tl.cast(atom, tl.int64) * n + atom)
        else:
            weight = tl.load(weights + row * n + atom)
            square = 1 / tl.maximum(weight * weight, 1e-30)
        overlaps = tl.load(basis + slots * n + atom, mask=slots < step, other=0.0)
        pivot = square - tl.sum(overlaps * overlaps, 0)
        if (score > floor) & (pivot > noise * square):
            length = tl.sqrt(pivot)
            coordinate = tl.load(products + atom) / length
            tl.store(
                factor + slots * sparsity + step,
                tl.where(slots < step, overlaps, length),
                mask=slots <= step,
            )
            tl.store(indices + row * sparsity + step, atom)
            tl.store(coordinates + row * sparsity + step, coordinate)
            tl.debug_barrier()  # Every thread has read this atom's product before it changes.
            for first in range(0, tl.where(step + 1 < sparsity, n, 0), ATOMS):
                columns = first + tl.arange(0, ATOMS)
                inside = columns < n
                new = _products_with(
                    table, visible + row * m, atom, columns, n, m, HAS_GRAM, FEATURES
                )
                for k in range(step):
                    new -= tl.load(basis + k * n + atom) * tl.load(
                        basis + k * n + columns, mask=inside, other=0.0
                    )
                new /= length
                tl.store(basis + step * n + columns, new, mask=inside)
                remaining = tl.load(products + columns, mask=inside, other=0.0) - coordinate * new
                tl.store(products + columns, remaining, mask=inside)
            tl.debug_barrier()  # The next step reads what other threads have written.
            left -= coordinate * coordinate
            step += 1
        else:
            left *= 0


def omp(x: Tensor, atoms: Tensor, mask: Tensor | None, rules: Rules) -> tuple[Tensor, Tensor]:
    """Indices and values of the codes. Nothing here waits for the device."""
    sparsity, tolerance, signed = rules
    (n, m), noise = atoms.shape, rounding_noise(atoms)
    has_gram = mask is None and n <= _MAX_GRAM_ATOMS
    table = full_product(atoms, atoms.T, for_gpu=True) if has_gram else atoms.T.contiguous()
    indices, values = x.new_zeros(len(x), sparsity, dtype=torch.long), x.new_zeros(len(x), sparsity)
    step = max(1, _BASIS_ELEMENTS // (sparsity * n))
    blocks = {"ATOMS": min(triton.next_power_of_2(n), 1024 if has_gram else 256), "FEATURES": 16}
    blocks["SLOTS"] = triton.next_power_of_2(sparsity)
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        scale = x[rows].abs().amax(1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
        part = x[rows] / scale
        visible = torch.ones_like(part) if mask is None else mask[rows].to(part).contiguous()
        weights = visible if has_gram else omp_torch.inverse_visible_norms(atoms, visible)
        energy = part.square().sum(1)
        surplus = energy - (tolerance / scale[:, 0]).square() if tolerance else 2 * energy
        factor = torch.eye(sparsity, dtype=x.dtype, device=x.device).repeat(len(part), 1, 1)
        products = full_product(part, atoms.T, for_gpu=True)
        given = products, table, visible, weights, noise * energy.sqrt(), surplus
        state = (x.new_empty(len(part), sparsity, n), factor, indices[rows], values[rows])
        with torch.cuda.device_of(x):
            pursue[(len(part),)](*given, *state, n, m, sparsity, noise, has_gram, signed, **blocks)
        solved = torch.linalg.solve_triangular(factor, values[rows, :, None], upper=True)
        values[rows] = solved[:, :, 0] * scale
    return indices, values
