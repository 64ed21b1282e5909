"""A signal as a sparse sum of shifted atoms."""

from itertools import islice

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from cdl_lightning.base import checks
from cdl_lightning.base.precision import full_float32
from cdl_lightning.base.tensors import unit_rows, untraced, working_dtype
from cdl_lightning.kernels.convolution import compiled_rounds, torch_rounds

_MAX_ROUNDS = 1000  # Some tens are usual. The limit keeps the time linear under any threshold.


def cross_correlations(atoms: Tensor) -> Tensor:
    """Entry (k, lag, j) is the product of atom k with atom j, ``lag - length + 1`` steps later."""
    with full_float32(atoms):
        return F.conv1d(atoms, atoms, padding=atoms.shape[2] - 1).mT.contiguous()


@untraced
def pursue(x: Tensor, atoms: Tensor, threshold: float | None) -> tuple[Tensor, list[tuple]]:
    """The scores that are left, (batch, padded time, n_atoms), and each round's picks in them."""
    length = atoms.shape[2]
    with full_float32(x):
        products = F.conv1d(x, atoms).mT
    unit = threshold or products.abs().amax((1, 2), keepdim=True) / 4
    padding = 0, 0, length, length + -products.shape[1] % (2 * length)
    scores = F.pad(products.div_(unit), padding, value=torch.nan).contiguous()
    find = compiled_rounds if x.is_cpu else torch_rounds
    rounds = find(scores.view(-1), cross_correlations(atoms).flatten(1), length * len(atoms))
    nothing = x.new_empty(0, dtype=torch.long), x.new_empty(0)
    return scores, list(islice(rounds, _MAX_ROUNDS)) or [nothing]


class ConvDictionaryLayer(nn.Module):
    """Unit atoms, and a pursuit that writes (batch, channels, time) as a sum of their shifts.

    It stops at the amplitude ``threshold``; by default a quarter of each signal's largest.
    """

    def __init__(
        self, n_channels: int, n_atoms: int, atom_length: int, threshold: float | None = None
    ) -> None:
        super().__init__()
        self.n_channels = checks.whole("n_channels", n_channels)
        self.n_atoms = checks.whole("n_atoms", n_atoms)
        self.atom_length = checks.whole("atom_length", atom_length)
        self.threshold = None if threshold is None else checks.positive("threshold", threshold)
        start = unit_rows(torch.randn(n_atoms, n_channels * atom_length))
        self.weight = nn.Parameter(start.view(n_atoms, n_channels, atom_length))

    @property
    def atoms(self) -> Tensor:
        """``weight`` with unit atoms, in at least float32: (n_atoms, channels, atom_length)."""
        rows = self.weight.flatten(1).to(working_dtype(self.weight.dtype))
        return unit_rows(rows).view(self.weight.shape)

    def forward(self, x: Tensor) -> Tensor:
        """Sparse activations (batch, n_atoms, time - atom_length + 1), with gradients."""
        if x.ndim != 3 or x.shape[1] != self.n_channels or x.shape[2] < self.atom_length:
            raise ValueError(
                f"expected (batch, channels, time) with {self.n_channels} channels and at least "
                f"{self.atom_length} steps, got shape {tuple(x.shape)}"
            )
        if not x.isfinite().all():
            raise ValueError("x holds NaN or infinity: fill in the missing samples first")
        x, atoms = x.to(working_dtype(self.weight.dtype)), self.atoms
        with torch.autocast(x.device.type, enabled=False):
            scores, rounds = pursue(x.detach(), atoms.detach(), self.threshold)
        # The pursuit has chosen the events; autograd follows their amplitudes round by round.
        length, n_steps, amplitudes = self.atom_length, x.shape[2], []
        residual = F.pad(x.mT, (0, 0, length, scores.shape[1] - length - n_steps)).flatten(0, 1)
        for places, _ in rounds:
            steps = places[:, None] // self.n_atoms + torch.arange(length, device=x.device)
            shapes = atoms.index_select(0, places % self.n_atoms).mT
            amplitudes.append((residual[steps] * shapes).sum((1, 2)))
            residual.index_put_((steps,), -amplitudes[-1][:, None, None] * shapes, accumulate=True)
        places = torch.cat([places for places, _ in rounds])
        dense = x.new_zeros(scores.numel()).index_add_(0, places, torch.cat(amplitudes))
        return dense.view_as(scores)[:, length : n_steps + 1].mT.contiguous().to(self.weight)

    def decode(self, activations: Tensor) -> Tensor:
        """The signals that the activations stand for."""
        return F.conv_transpose1d(activations, self.atoms.to(activations.dtype))
