"""SAELens's matching pursuit, and the decoder for which it leaves the least error.

Its encoder is tied to its decoder W. It starts from the residual ``r = x - b_dec``, and repeats

    i = argmax(W r),    v = max(W_i . r, 0),    z_i += v,    r -= v W_i

It never refits a value, and cannot lower one. So with unit rows, the first atoms take what later,
similar ones would explain better. Rows of squared length a < 1 take only that share at each step.
This *relaxation* is the one thing that the export chooses.
"""

import math

import torch
from torch import Tensor

from cdl_lightning.base.codes import Codes, in_chunks
from cdl_lightning.base.seeds import torch_stream
from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.data.statistics import principal_axes

# Near the best relaxation, a difference of 0.05 changes the error by about 1%.
_RELAXATIONS = (1.0, 0.95, 0.9, 0.85, 0.8, 0.75, 0.7, 0.65, 0.6)
_MAX_CHOOSING_ROWS = 256
# With this weight, synthetic rows chose about the relaxation that real activations chose.
_BROAD_WEIGHT = 0.35


def pursue(x: Tensor, decoder: Tensor, n_steps: int) -> Codes:
    """SAELens's codes of rows less ``b_dec``, with a slot for each step. Latents may repeat."""

    def code(residual: Tensor, _mask: Tensor | None) -> Codes:
        indices = []
        values = []
        for _ in range(n_steps):
            product, index = (residual @ decoder.T).max(1)
            value = product.relu()
            residual = residual - value[:, None] * decoder[index]
            indices.append(index)
            values.append(value)
        return Codes(torch.stack(indices, 1), torch.stack(values, 1), len(decoder))

    return in_chunks(code, x, None, row_size=len(decoder))


def best_decoder(directions: Tensor, x: Tensor, n_steps: int) -> Tensor:
    """The unit ``directions``, at the common length that best codes the first rows of ``x``.

    Each of those rows counts alike, so that a few huge ones do not decide.
    """
    rows = unit_rows(x[:_MAX_CHOOSING_ROWS])

    def squared_error(decoder: Tensor) -> float:
        return float(pursue(rows, decoder, n_steps).residual(rows, None, decoder).square().sum())

    decoders = (directions * math.sqrt(relaxation) for relaxation in _RELAXATIONS)
    return min(decoders, key=squared_error)


def synthetic_rows(atoms: Tensor, n_rows: int) -> Tensor:
    """Gaussian rows of length 1 that stand in for real ones, the same on every call.

    Real rows crowd into their main directions more than their atoms do. So the spread along each
    of the atoms' principal axes is the sum of a narrow profile and of the atoms' own, broad one.
    """
    axes, variances = principal_axes(atoms, most=atoms.shape[1])
    narrow = unit_rows(variances.square())
    broad = unit_rows(variances.sqrt())
    spreads = narrow + _BROAD_WEIGHT * broad
    generator = torch_stream(0, "synthetic rows")
    factors = torch.randn(n_rows, len(axes), generator=generator, dtype=atoms.dtype)
    return unit_rows((factors * spreads) @ axes)
