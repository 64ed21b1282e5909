"""A small convolutional encoder and the layer, trained together on digits without labels.

It prints the accuracy of a linear probe with five labels a class, beside that of the layer alone.
"""

import argparse
from typing import NamedTuple

import numpy as np
import torch
from lightning.pytorch import Trainer, seed_everything
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import normalize
from torch import nn

import cdl_lightning as cdl

IMAGE_SHAPE = (8, 8)
# The layer takes this many features: an image's pixels, or the encoder's outputs.
N_FEATURES = 64
VIEW_NOISE = 0.3
LABELS_PER_CLASS = 5
# The probe's accuracy is the mean over this many draws of the labelled images.
PROBE_DRAWS = 6


class Digits(NamedTuple):
    """Images of shape (images, 1, 8, 8), and their labels."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray


def split_digits() -> Digits:
    rows, y = load_digits(return_X_y=True)
    images = rows.reshape(-1, 1, *IMAGE_SHAPE)
    x_train, x_test, y_train, y_test = train_test_split(images, y, stratify=y, random_state=0)
    return Digits(x_train, y_train, x_test, y_test)


def make_encoder() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, kernel_size=3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, kernel_size=3, stride=2, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, N_FEATURES),
    )


def add_noise(images: torch.Tensor) -> torch.Tensor:
    return images + VIEW_NOISE * torch.randn_like(images)


def train(images: np.ndarray, with_encoder: bool, steps: int) -> cdl.Model:
    """Pretrain with neighbours as positives, and load the model that the run saved."""
    layer = cdl.DictionaryLayer(N_FEATURES, n_atoms=128, coder=cdl.OMP(sparsity=8))
    encoder = make_encoder() if with_encoder else None
    module = cdl.SimCDL(layer, temperature=0.2, encoder=encoder, positives="neighbours")
    data = cdl.VectorDataModule(
        images,
        image_shape=IMAGE_SHAPE,
        val_fraction=0,
        preprocessing=cdl.Preprocessing(centre=True, scale="common"),
        augment=add_noise,
    )
    log_folder = "logs/encoder" if with_encoder else "logs/layer"
    trainer = Trainer(max_steps=steps, default_root_dir=log_folder, enable_model_summary=False)
    trainer.fit(module, data)

    if with_encoder:
        # The file holds the encoder's weights but not its code, so they are loaded into a new one.
        return cdl.load(trainer.log_dir, encoder=make_encoder())
    return cdl.load(trainer.log_dir)


def probe_accuracy(model: cdl.Model, digits: Digits) -> float:
    """The test accuracy of logistic regression on unit codes, with a few labels for each class."""
    train_codes = normalize(model.encode(digits.x_train).to_dense())
    test_codes = normalize(model.encode(digits.x_test).to_dense())
    class_rows = [np.flatnonzero(digits.y_train == label) for label in np.unique(digits.y_train)]

    accuracies = []
    for seed in range(PROBE_DRAWS):
        rng = np.random.default_rng(seed)
        labelled = np.concatenate(
            [rng.choice(rows, LABELS_PER_CLASS, replace=False) for rows in class_rows]
        )
        probe = LogisticRegression(C=30).fit(train_codes[labelled], digits.y_train[labelled])
        accuracies.append(probe.score(test_codes, digits.y_test))
    return float(np.mean(accuracies))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()

    digits = split_digits()
    for name, with_encoder in (("layer alone", False), ("encoder and layer", True)):
        percentages = []
        for seed in range(options.seeds):
            seed_everything(seed, verbose=False)
            model = train(digits.x_train, with_encoder, options.steps)
            percentages.append(100 * probe_accuracy(model, digits))
        print(f"{name}: {np.mean(percentages):.1f} ± {np.std(percentages):.1f}")


if __name__ == "__main__":
    main()
