"""OnlineKSVD on contexts with a mean, padding and huge first tokens, in one process or several."""

import sys

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from torch.utils.data import DataLoader

import cdl_lightning as cdl

TRUTH = torch.nn.functional.normalize(
    torch.randn(24, 20, generator=torch.Generator().manual_seed(0))
)


def contexts(n_contexts, seed=0):
    """(contexts, 16, 20): each token is a mean, two planted atoms and a little noise."""
    generator = torch.Generator().manual_seed(100 + seed)
    indices = torch.rand(n_contexts, 16, 24, generator=generator).topk(2).indices
    values = torch.randn(n_contexts, 16, 2, generator=generator)
    x = cdl.Codes(indices, values, 24).decode(TRUTH) + torch.linspace(-1, 1, 20)
    return x + 0.03 * torch.randn(x.shape, generator=generator)


def online(center=True, batch_size=480, n_atoms=32):
    layer = cdl.DictionaryLayer(20, n_atoms, cdl.OMP(2), torch.Generator().manual_seed(0))
    return cdl.OnlineKSVD(layer, batch_size, center=center)


def explained(model, x):
    """The explained variance of these tokens, straight from its definition."""
    x = x.flatten(0, -2).double()
    residual = x - torch.from_numpy(model.decode(model.encode(x)))
    return float(1 - residual.square().nansum() / (x - x.nanmean(0)).square().nansum())


def padded(n_contexts, seed):
    x = contexts(n_contexts, seed)
    x[:, 0] *= 30
    x[1, 2, 3] = torch.nan
    mask = torch.arange(16) < 10 + torch.arange(n_contexts)[:, None] % 7
    x[~mask] = torch.inf
    return [{"x": tokens, "attention_mask": row} for tokens, row in zip(x, mask, strict=True)]


def run(folder, devices):
    def trainer(*callbacks):
        strategy = "ddp" if devices > 1 else "auto"
        settings = {"accelerator": "cpu", "devices": devices, "strategy": strategy}
        return Trainer(default_root_dir=folder, max_epochs=1, callbacks=list(callbacks), **settings)

    saver = ModelCheckpoint(folder, "{step}", every_n_train_steps=6, save_top_k=-1)
    first = trainer(saver, cdl.DictionaryMonitor())
    shard = padded(400, seed=0)[first.global_rank :: devices]
    batches = list(DataLoader(shard, 10 // devices))
    held_out = [padded(7, seed=1), padded(21, seed=2)]  # Two ranks must pad both.
    module = online()
    first.fit(module, iter(batches), [DataLoader(rows, 3) for rows in held_out])
    resumed = online()
    trainer().fit(resumed, iter(batches[6:]), ckpt_path=f"{folder}/step=6.ckpt")

    ordinary = [torch.cat([c["x"][c["attention_mask"]][1:] for c in rows]) for rows in held_out]
    names = [f"val_explained_variance/dataloader_idx_{number}" for number in (0, 1)]
    result = {
        "atoms": module.layer.weight.data,
        "resumed atoms": resumed.layer.weight.data,
        "mean": module.mean,
        "notes": module.model.summary["notes"],
        "scores": [float(first.callback_metrics[name]) for name in names],
        "scores by hand": [explained(module.model, rows) for rows in ordinary],
    }
    torch.save(result, f"{folder}/rank{first.global_rank}.pt")
    return result


if __name__ == "__main__":
    run(sys.argv[1], devices=2)
