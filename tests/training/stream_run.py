"""OnlineKSVD on a planted dictionary, with a shard of the stream for each process."""

import sys

import torch
from lightning.pytorch import Trainer

import cdl_lightning as cdl


def planted(n_rows):
    generator = torch.Generator().manual_seed(0)
    truth = torch.nn.functional.normalize(torch.randn(24, 20, generator=generator))
    indices = torch.rand(n_rows, 24, generator=generator).topk(2).indices
    return truth, cdl.Codes(indices, torch.randn(n_rows, 2, generator=generator), 24).decode(truth)


def noisy():
    """Noise keeps the choices of the coder and of the moves clear of rounding errors."""
    x = planted(12_000)[1]
    x[5, 5] = torch.nan  # Only one rank has a mask for this batch.
    return x + 0.03 * torch.randn(x.shape, generator=torch.Generator().manual_seed(1))


def online(batch_size=240, center=False):
    layer = cdl.DictionaryLayer(20, 24, cdl.OMP(2), torch.Generator().manual_seed(0))
    return cdl.OnlineKSVD(layer, batch_size, center)


if __name__ == "__main__":
    module, folder = online(), sys.argv[1]
    settings = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "max_epochs": 1}
    trainer = Trainer(default_root_dir=folder, **settings)
    rank = trainer.global_rank  # The ranks' batches differ in size.
    shard = noisy().view(-1, 100, 20).split([30, 70], 1)[rank]
    trainer.fit(module, (batch for batch in shard))
    torch.save((module.layer.weight.data, module.ksvd.rows_seen), f"{folder}/rank{rank}.pt")
