"""OMP within each of many small groups of atoms, in one call.

A call of ``omp_cpu`` for each group would spend most of its time on preparing the atoms. The steps
themselves are those of ``omp_gram``. Throughout, the atoms are sorted by group.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.kernels import omp_gram, products, threads
from cdl_lightning.kernels.jit import kernel, loop
from cdl_lightning.kernels.omp_gram import Scratch
from cdl_lightning.kernels.omp_torch import rounding_noise
from cdl_lightning.kernels.pursuit import Slots, Stopping, back_substitute
from cdl_lightning.kernels.rowwise import dot, energy

_ROWS_PER_SPAN = 64
# A step of OMP costs about as much as this many multiply-adds for each atom and slot.
_STEP_COST = 30


class Groups(NamedTuple):
    atoms: ndarray
    starts: ndarray
    """Group g is ``atoms[starts[g] : starts[g + 1]]``."""
    grams: ndarray
    """For each atom, its products with the atoms of its own group, padded to the largest group."""
    noise: float

    @classmethod
    def of(cls, atoms: Tensor, sizes: list[int]) -> "Groups":
        starts = np.array([0, *itertools.accumulate(sizes)])
        grams = products.scratch(len(atoms), max(sizes), atoms.numpy().dtype)
        groups = cls(atoms.numpy(), starts, grams, rounding_noise(atoms))
        _fill_grams(groups)
        return groups

    @property
    def n_groups(self) -> int:
        return len(self.starts) - 1


class _Work(NamedTuple):
    """One thread's arrays for coding one row in one group."""

    scratch: Scratch
    code: Slots
    stopping: Stopping

    @classmethod
    def of(cls, groups: Groups, sparsity: int) -> "_Work":
        return cls(
            scratch=Scratch.of(groups.grams, n_rows=1, sparsity=sparsity),
            code=Slots.zeros(groups.atoms[:1], sparsity),
            stopping=Stopping(signed=True, squared_tolerance=-math.inf, noise=groups.noise),
        )


class InEveryGroup(NamedTuple):
    codes: ndarray
    """(rows, atoms): the dense codes of all groups, side by side."""
    errors: ndarray
    """(rows, groups, sparsity): the squared residual after each step."""


def code_in_every_group(x: Tensor, groups: Groups, sparsity: int) -> InEveryGroup:
    """Code each of the contiguous rows with each group by itself."""
    rows = x.numpy()
    codes = (x @ torch.from_numpy(groups.atoms).T).numpy()
    errors = np.empty((len(rows), groups.n_groups, sparsity), rows.dtype)

    def work(spans: threads.Spans) -> None:
        arrays = _Work.of(groups, sparsity)
        for start, stop in spans:
            span = slice(start, stop)
            _code_in_every_group(rows[span], groups, arrays, codes[span], errors[span])

    threads.share(work, len(rows), _ROWS_PER_SPAN, cost=_STEP_COST * codes.size * sparsity)
    return InEveryGroup(codes, errors)


def code_in_own_group(x: Tensor, group_of_row: ndarray, groups: Groups, sparsity: int) -> Slots:
    """Code each of the contiguous rows with the atoms of just one group."""
    rows = x.numpy()
    codes = Slots.zeros(rows, sparsity)

    def work(spans: threads.Spans) -> None:
        arrays = _Work.of(groups, sparsity)
        for start, stop in spans:
            span = slice(start, stop)
            span_codes = codes.between(start, stop)
            _code_in_own_group(rows[span], group_of_row[span], groups, arrays, span_codes)

    atoms_per_group = len(groups.atoms) / groups.n_groups
    cost = atoms_per_group * (rows.size + _STEP_COST * codes.values.size)
    threads.share(work, len(rows), _ROWS_PER_SPAN, cost)
    return codes


@kernel
def _fill_grams(groups: Groups) -> None:
    grams = groups.grams
    for group in range(len(groups.starts) - 1):
        first = groups.starts[group]
        size = groups.starts[group + 1] - first
        for j in range(size):
            for k in range(j + 1):
                product = dot(groups.atoms, first + j, groups.atoms, first + k)
                grams[first + j, k] = product
                grams[first + k, j] = product
            for k in range(size, grams.shape[1]):
                grams[first + j, k] = 0


@kernel
def _code_in_every_group(
    x: ndarray, groups: Groups, work: _Work, codes: ndarray, errors: ndarray
) -> None:
    """``codes`` comes with the rows' products with the atoms, which the codes replace."""
    values = work.code.values
    for i in range(len(x)):
        row_energy = energy(x, i)
        for group in range(len(groups.starts) - 1):
            group_code = codes[i, groups.starts[group] : groups.starts[group + 1]]
            for j in range(len(group_code)):
                work.scratch.products[0, j] = group_code[j]
                group_code[j] = 0
            size = _choose_atoms(row_energy, group, groups, work)

            # The values are still coordinates in an orthonormal basis, so their squares add up.
            error = row_energy
            for step in range(errors.shape[2]):
                if step < size:
                    error -= np.float64(values[0, step]) ** 2
                errors[i, group, step] = 0 if error < groups.noise * row_energy else error

            back_substitute(work.scratch.factor, np.intp(0), size, values, np.intp(0))
            for step in range(size):
                group_code[work.code.indices[0, step]] = values[0, step]


@kernel
def _code_in_own_group(
    x: ndarray, group_of_row: ndarray, groups: Groups, work: _Work, codes: Slots
) -> None:
    for i in range(len(x)):
        group = group_of_row[i]
        first = groups.starts[group]
        for j in range(groups.starts[group + 1] - first):
            work.scratch.products[0, j] = dot(x, i, groups.atoms, first + j)
        size = _choose_atoms(energy(x, i), group, groups, work)
        back_substitute(work.scratch.factor, np.intp(0), size, work.code.values, np.intp(0))
        for step in range(size):
            codes.indices[i, step] = first + work.code.indices[0, step]
            codes.values[i, step] = work.code.values[0, step]


@loop
def _choose_atoms(row_energy: float, group: int, groups: Groups, work: _Work) -> np.intp:
    """OMP's steps from the products in the scratch. It returns the number of atoms chosen."""
    gram = groups.grams[groups.starts[group] : groups.starts[group + 1]]
    for j in range(len(gram), work.scratch.products.shape[1]):
        work.scratch.products[0, j] = 0
    return omp_gram.choose_atoms(
        np.intp(0), row_energy, gram, work.stopping, work.scratch, work.code
    )
