"""OMP in Triton: one program runs all of a row's steps, in the form of ``omp_gram``.

A mask, or too many atoms for a Gram matrix, is left to ``omp_torch``. Set ``TRITON_INTERPRET=1``
before importing this to run it on a CPU.
"""

from __future__ import annotations

import torch
import triton
import triton.language as tl
from torch import Tensor

from cdl_lightning.base.precision import full_float32
from cdl_lightning.kernels import omp_torch
from cdl_lightning.kernels.omp_torch import Rules, rounding_noise

_MAX_GRAM_ATOMS, _BASIS_ELEMENTS = 16_384, 2**27


@triton.jit(do_not_specialize=["n", "sparsity"])  # A size of 1 must not become a constant.
def pursue(
    products: tl.tensor,
    gram: tl.tensor,
    floors: tl.tensor,
    surplus: tl.tensor,
    basis: tl.tensor,
    factor: tl.tensor,
    indices: tl.tensor,
    coordinates: tl.tensor,
    n: tl.tensor,
    sparsity: tl.tensor,
    noise: tl.tensor,
    SIGNED: tl.constexpr,
    ATOMS: tl.constexpr,
    SLOTS: tl.constexpr,
) -> None:
    """``surplus`` is a row's energy above the tolerance."""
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
            top = tl.max(scores, 0)
            atom = tl.where(top > score, first + tl.argmax(scores, 0), atom)
            score = tl.maximum(top, score)
        line = gram + tl.cast(atom, tl.int64) * n
        square = tl.load(line + atom)
        overlaps = tl.load(basis + slots * n + atom, mask=slots < step, other=0.0)
        pivot = square - tl.sum(overlaps * overlaps, 0)
        if (score > floor) & (pivot > noise * square):
            length = tl.sqrt(pivot)
            coordinate = tl.load(products + atom) / length
            column = tl.where(slots < step, overlaps, length)
            tl.store(factor + slots * sparsity + step, column, mask=slots <= step)
            tl.store(indices + row * sparsity + step, atom)
            tl.store(coordinates + row * sparsity + step, coordinate)
            tl.debug_barrier()  # Every thread has read this atom's product before it changes.
            for first in range(0, tl.where(step + 1 < sparsity, n, 0), ATOMS):
                columns = first + tl.arange(0, ATOMS)
                inside = columns < n
                new = tl.load(line + columns, mask=inside, other=0.0)
                for k in range(step):
                    earlier = tl.load(basis + k * n + columns, mask=inside, other=0.0)
                    new -= tl.load(basis + k * n + atom) * earlier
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
    if mask is not None or len(atoms) > _MAX_GRAM_ATOMS:
        return omp_torch.omp(x, atoms, mask, rules)
    (sparsity, tolerance, signed), n, noise = rules, len(atoms), rounding_noise(atoms)
    with full_float32(x):
        gram = atoms @ atoms.T
    indices, values = x.new_zeros(len(x), sparsity, dtype=torch.long), x.new_zeros(len(x), sparsity)
    step = max(1, _BASIS_ELEMENTS // (sparsity * n))
    blocks = {"ATOMS": min(triton.next_power_of_2(n), 1024)}
    blocks["SLOTS"] = triton.next_power_of_2(sparsity)
    for rows in (slice(start, start + step) for start in range(0, len(x), step)):
        scale = x[rows].abs().amax(1, keepdim=True).clamp_min(torch.finfo(x.dtype).tiny)
        part = x[rows] / scale
        energy = part.square().sum(1)
        surplus = energy - (tolerance / scale[:, 0]).square() if tolerance else 2 * energy
        factor = torch.eye(sparsity, dtype=x.dtype, device=x.device).repeat(len(part), 1, 1)
        with full_float32(x):
            products = part @ atoms.T
        given = products, gram, noise * energy.sqrt(), surplus
        state = (x.new_empty(len(part), sparsity, n), factor, indices[rows], values[rows])
        with torch.cuda.device_of(x):
            pursue[(len(part),)](*given, *state, n, sparsity, noise, signed, **blocks)
        solved = torch.linalg.solve_triangular(factor, values[rows, :, None], upper=True)
        values[rows] = solved[:, :, 0] * scale
    return indices, values
