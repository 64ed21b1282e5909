"""One rank of the distributed tests: `ddp_run.py FOLDER RANKS`. It saves what it saw."""

import sys
from pathlib import Path

import numpy as np
import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, DistributedSampler, Subset, TensorDataset

import cdl_lightning as cdl
from cdl_lightning.base.ranks import Ranks
from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.minibatch import Refinement
from cdl_lightning.dictionary.passes import Search


def own_parts(x, y, folder):
    """A loader that Lightning pads, an encoder with running statistics, and a plain function."""
    encoder = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.BatchNorm1d(32))
    layer = cdl.DictionaryLayer(32, 60, cdl.OMP(1))
    module = cdl.SimCDL(layer, encoder=encoder, augment=lambda b: b + 0.1 * torch.randn_like(b))
    assignment = cdl.AtomAssignment()
    trainer = Trainer(
        accelerator="cpu",
        devices=2,
        strategy="ddp",
        max_epochs=2,
        callbacks=[assignment, cdl.KSVDRefinement(3)],
        default_root_dir=folder / "own",
        enable_progress_bar=False,
    )
    trainer.fit(module, DataLoader(TensorDataset(x[:1001], y[:1001]), 64, shuffle=True))
    wrong = torch.cat([(y[1001:1002] + 1) % 10, y[1002:1100]])  # Padding repeats the first row.
    (tested,) = trainer.test(module, DataLoader(TensorDataset(x[1001:1100], wrong), 20))
    return {
        "probabilities": torch.tensor(module.model.predict_proba(x[1001:])),
        "rows": len(module.fit_state.dataset.rows),
        "tested": tested["test_accuracy"],
        "accuracy": float((module.model.predict(x[1001:1100]) == wrong.numpy()).mean()),
    }


def paired(x, folder, n_ranks):
    """The map, the atoms and the scores of a fit on pairs, and of one on a loader of them."""
    partners = x + np.random.default_rng(0).normal(0, 4, x.shape)
    seen = {}
    for name in ("module", "loader"):
        encoder = torch.nn.Linear(64, 64, bias=False).double()
        torch.nn.init.eye_(encoder.weight)
        module = cdl.SimCDL(cdl.DictionaryLayer(64, 32, cdl.OMP(4)).double(), encoder=encoder)
        trainer = Trainer(
            accelerator="cpu",
            devices=n_ranks,
            strategy="ddp" if n_ranks > 1 else "auto",
            max_steps=3,
            default_root_dir=folder / name,
            enable_progress_bar=False,
        )
        rows = TensorDataset(torch.tensor(x), torch.tensor(partners))
        new_pairs = DataLoader(Subset(rows, range(600, 801)), 50)
        if name == "module":
            data = cdl.VectorDataModule(x[:600], paired=partners[:600], batch_size=64 // n_ranks)
            trainer.fit(module, data)
        else:
            train = Subset(rows, range(600))
            in_order = DistributedSampler(train, n_ranks, trainer.global_rank, shuffle=False)
            trainer.fit(module, DataLoader(train, 64 // n_ranks, sampler=in_order), new_pairs)
        (tested,) = trainer.test(module, new_pairs)
        score = module.model.summary["held_out"]["value"]
        seen[name] = encoder.weight.detach(), module.model.atoms, score, tested["test_recall_at_10"]
    return seen


def run(folder, n_ranks):
    x, y = load_digits(return_X_y=True)
    seen = {}

    def fit(name, callbacks, steps, **settings):
        module = cdl.SimCDL(cdl.DictionaryLayer(64, 100, cdl.OMP(4)).double(), **settings)
        # Without augmentation, one process and two see the very same global batch.
        data = cdl.VectorDataModule(x[:1001], y[:1001], 64 // n_ranks, augment=[])
        quiet = {
            "enable_progress_bar": False,
            "enable_model_summary": False,
            "num_sanity_val_steps": 0,
        }
        strategy = "ddp" if n_ranks > 1 else "auto"
        trainer = Trainer(
            accelerator="cpu",
            devices=n_ranks,
            strategy=strategy,
            max_steps=steps,
            callbacks=callbacks,
            default_root_dir=folder / name,
            **quiet,
        )
        trainer.fit(module, data)
        seen[name] = module.layer.atoms.detach()
        return trainer, module.model

    def keep_gradient(trainer, module, optimizer):
        seen.setdefault("gradients", []).append(module.layer.weight.grad.clone())

    assignment, monitor, refinement = (
        cdl.AtomAssignment(),
        cdl.DictionaryMonitor(),
        cdl.KSVDRefinement(4, batch_size=300),
    )
    watch = LambdaCallback(on_before_optimizer_step=keep_gradient)
    fit("bank", [watch], 3, negatives=cdl.MemoryBank(), reconstruction=1.0)
    _, model = fit(
        "classes",
        [
            watch,
            assignment,
            cdl.KSVDRefinement(3, penalty=cdl.IDL()),
            cdl.ResidualContrast(8),
            monitor,
        ],
        5,
    )
    trainer, _ = fit("global", [refinement], 1)
    seen |= {"usage": assignment.usage, "metrics": monitor.final, "errors": refinement.errors}
    seen["accuracy"] = float((model.predict(x[1001:]) == y[1001:]).mean())
    ranks = Ranks(trainer.global_rank, n_ranks)
    rows = Rows(np.where(x == 7, np.nan, x).astype(float))
    start = torch.nn.functional.normalize(torch.tensor(x[:20]).double())
    start[1:4] = 0  # Atoms that must move.
    settings = Refinement(6, batch_size=300, all_at_once=True)
    search = Search(cdl.OMP(3), rows, rows[:0], settings, grows=True, ranks=ranks)
    seen["search"] = list(search.passes(start))[-1][0]
    seen["pairs"] = paired(x, folder, n_ranks)
    if n_ranks > 1:
        seen["own parts"] = own_parts(torch.tensor(x).float() / 16, torch.tensor(y), folder)
    torch.save(seen, folder / f"rank{trainer.global_rank}.pt")
    return seen


if __name__ == "__main__":
    run(Path(sys.argv[1]), int(sys.argv[2]))
