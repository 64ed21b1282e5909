"""A small convolutional encoder and the layer, trained together on digits without labels.

It prints the accuracy of a linear probe with five labels a class, beside that of the layer alone.
"""

import argparse

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import normalize
from torch import nn

import cdl_lightning as cdl


def network() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(32 * 4 * 4, 64)),
    )


def few_label_accuracy(model: cdl.Model, x, y, x_test, y_test) -> float:
    z, z_test = (normalize(model.encode(rows).to_dense()) for rows in (x, x_test))
    scores = []
    for rng in map(np.random.default_rng, range(6)):
        few = np.concatenate([rng.choice(np.flatnonzero(y == c), 5, False) for c in range(10)])
        scores.append(LogisticRegression(C=30).fit(z[few], y[few]).score(z_test, y_test))
    return float(np.mean(scores))


def train(x, with_encoder: bool, steps: int) -> cdl.Model:
    layer = cdl.DictionaryLayer(64, 128, cdl.OMP(sparsity=8))
    encoder = network() if with_encoder else None
    module = cdl.SimCDL(layer, temperature=0.2, encoder=encoder, positives="neighbours")
    data = cdl.VectorDataModule(
        x,
        image_shape=(8, 8),
        val_fraction=0,
        preprocessing=cdl.Preprocessing(centre=True, scale="common"),
        augment=lambda images: images + 0.3 * torch.randn_like(images),
    )
    logs = f"logs/{'encoder' if with_encoder else 'layer'}"
    trainer = Trainer(max_steps=steps, default_root_dir=logs, enable_model_summary=False)
    trainer.fit(module, data)
    return cdl.load(trainer.log_dir, encoder=network() if with_encoder else None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    x, y = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(x.reshape(-1, 1, 8, 8), y, stratify=y, random_state=0)
    for name, with_encoder in (("layer alone", False), ("encoder and layer", True)):
        scores = []
        for seed in range(options.seeds):
            seed_everything(seed, verbose=False)
            model = train(x, with_encoder, options.steps)
            scores.append(100 * few_label_accuracy(model, x, y, x_test, y_test))
        print(f"{name}: {np.mean(scores):.1f} ± {np.std(scores):.1f}")


if __name__ == "__main__":
    main()
