"""A top-k autoencoder (Gao et al., 2024) that trains for a given CPU time."""

from __future__ import annotations

import math
import time

import torch
from torch import Tensor, nn

import cdl_lightning as cdl
from cdl_lightning.base.codes import summing_by_atom

# The rate rises over the first share of the time, and revivals end at the second.
WARM_UP_SHARE = 0.02
REVIVAL_SHARE = 0.8
# A latent is dead once it has been unused for this many rows, times the number of latents.
IDLE_ROWS_PER_LATENT = 8


class Autoencoder(nn.Module):
    """It has unit decoder rows, and an encoder that starts as a copy of them."""

    def __init__(self, n_features: int, n_latents: int, k: int) -> None:
        super().__init__()
        self.k = k
        self.encoder = nn.Linear(n_features, n_latents)
        self.decoder = nn.Parameter(nn.functional.normalize(torch.randn(n_latents, n_features)))
        self.encoder.weight.data = self.decoder.data.clone()
        self.encoder.bias.data.zero_()
        self.requires_grad_(False)  # ``_set_gradients`` takes the place of autograd.

    def encode(self, x: Tensor) -> cdl.Codes:
        values, indices = self.encoder(x).topk(self.k, sorted=False)
        return cdl.Codes(indices, values.relu(), len(self.decoder))

    def decode(self, codes: cdl.Codes) -> Tensor:
        return codes.decode(self.decoder)

    def fit(
        self, x: Tensor, learning_rate: float, batch_rows: int, cpu_seconds: float
    ) -> Autoencoder:
        """Train with Adam on random batches, with a warm-up and a cosine decay over the time."""
        optimizer = torch.optim.Adam(self.parameters(), fused=True)
        rows_since_use = torch.zeros(len(self.decoder))
        start_time = time.process_time()
        while True:
            progress = (time.process_time() - start_time) / cpu_seconds
            if progress >= 1:
                return self
            warm_up = progress / WARM_UP_SHARE
            decay = (1 + math.cos(math.pi * progress)) / 2
            optimizer.param_groups[0]["lr"] = learning_rate * min(warm_up, decay)

            batch = x[torch.randint(len(x), (batch_rows,))]
            codes = self.encode(batch)
            residual = batch - self.decode(codes)
            self._set_gradients(batch, codes, residual)
            optimizer.step()

            rows_since_use += batch_rows
            rows_since_use.masked_fill_(codes.usage() > 0, 0)
            if progress < REVIVAL_SHARE:
                self._revive_dead_latents(rows_since_use, residual)
            self.decoder /= self.decoder.norm(dim=1, keepdim=True)

    def _set_gradients(self, batch: Tensor, codes: cdl.Codes, residual: Tensor) -> None:
        """The gradients of the mean squared error, less the part along each decoder row.

        They are summed over only the active latents, where autograd would take a dense product.
        """
        output_gradient = -2 * residual / len(batch)
        values = codes.values.clone().requires_grad_()
        self.decode(cdl.Codes(codes.indices, values, codes.n_atoms)).backward(output_gradient)
        value_gradient = values.grad * (codes.values > 0)

        sum_by_latent = summing_by_atom(codes.indices, codes.n_atoms)
        ones = torch.ones(len(batch), 1)
        self.encoder.weight.grad = sum_by_latent(value_gradient, batch)
        self.encoder.bias.grad = sum_by_latent(value_gradient, ones)[:, 0]
        along_rows = sum_by_latent(value_gradient * codes.values, ones)
        gradient = sum_by_latent(codes.values, output_gradient)
        self.decoder.grad = gradient.addcmul_(along_rows, self.decoder, value=-1)

    def _revive_dead_latents(self, rows_since_use: Tensor, residual: Tensor) -> None:
        """Point each dead latent at one of the largest residuals, and reset its count of rows."""
        is_dead = rows_since_use > IDLE_ROWS_PER_LATENT * len(self.decoder)
        dead = is_dead.nonzero()[: len(residual), 0]
        if len(dead) == 0:
            return
        worst_rows = residual.norm(dim=1).topk(len(dead)).indices
        directions = nn.functional.normalize(residual[worst_rows])
        self.decoder[dead] = directions
        self.encoder.weight[dead] = directions
        self.encoder.bias[dead] = 0
        rows_since_use[dead] = 0
