"""1-NN accuracy of an index of 8 bytes a row that is fitted on pairs, beside dense rows and CSR."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple
from unittest import mock

import harness

import numpy as np
import torch
import torch.nn.functional as F
from sklearn.preprocessing import normalize
from torch import Tensor, nn

import cdl_lightning as cdl
from cdl_lightning.jobs.features import pairs as pair_job

BYTES_PER_ROW = 8

# The autoencoder stores two latents, each as an index and a value of 16 bits.
ACTIVE_LATENTS = 2
LATENTS_PER_FEATURE = 4
AUTOENCODER_STEPS = 600
AUTOENCODER_BATCH_PAIRS = 256
AUTOENCODER_RATE = 2e-3
TEMPERATURE = 0.2
CONTRASTIVE_WEIGHT = 0.1
# The loss also has the error with four times as many latents, and that of the dead latents.
WIDER_WEIGHT = 1 / 8
AUXILIARY_WEIGHT = 1 / 32
AUXILIARY_LATENTS = 64
STEPS_UNTIL_DEAD = 30


class Task(NamedTuple):
    """Pairs to learn from, rows to store, and queries."""

    first: np.ndarray
    second: np.ndarray
    stored: np.ndarray
    stored_labels: np.ndarray
    queries: np.ndarray
    query_labels: np.ndarray

    def accuracy(self, best_matches: np.ndarray) -> float:
        return harness.percent(self.stored_labels[best_matches] == self.query_labels)

    def cosine_accuracy(self, features: Callable[[np.ndarray], np.ndarray]) -> float:
        cosines = normalize(features(self.queries)) @ normalize(features(self.stored)).T
        return self.accuracy(cosines.argmax(1))

    def index_accuracy(self, index: cdl.SparseIndex) -> float:
        _, rows = index.add(self.stored).search(self.queries, k=1)
        return self.accuracy(rows[:, 0])


def make_task(split: harness.Split, seed: int, on_new_classes: bool) -> Task:
    """Match each class's training rows into disjoint pairs. All training rows are stored.

    With ``on_new_classes``, the pairs are of a random half of the classes, and the queries are of
    the other half.
    """
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.unique(split.y_train))
    paired_classes = classes[: len(classes) // 2] if on_new_classes else classes
    pairs = []
    for label in paired_classes:
        members = rng.permutation(np.flatnonzero(split.y_train == label))
        pairs.append(members[: len(members) // 2 * 2].reshape(-1, 2))
    first, second = split.x_train[np.concatenate(pairs).T]

    is_query = np.isin(split.y_test, paired_classes) != on_new_classes
    return Task(
        first, second, split.x_train, split.y_train, split.x_test[is_query], split.y_test[is_query]
    )


def dense_rows(task: Task, seed: int) -> float:
    return task.cosine_accuracy(lambda x: x)


def index_without_pairs(task: Task, seed: int) -> float:
    rows = np.concatenate([task.first, task.second])
    return task.index_accuracy(cdl.SparseIndex(BYTES_PER_ROW, seed).fit(rows))


def index_of_all_rows(task: Task, seed: int) -> float:
    return task.index_accuracy(cdl.SparseIndex(BYTES_PER_ROW, seed).fit(task.stored))


def index_with_pairs(task: Task, seed: int) -> float:
    index = cdl.SparseIndex(BYTES_PER_ROW, seed).fit(task.first, paired=task.second)
    return task.index_accuracy(index)


def index_without_nt_xent(task: Task, seed: int) -> float:
    with mock.patch.object(pair_job, "_EPOCHS", 0):
        return index_with_pairs(task, seed)


def learner(task: Task, seed: int, steps: int | None) -> cdl.DictionaryLearner:
    return cdl.DictionaryLearner(steps=steps, random_state=seed).fit(task.first, paired=task.second)


def mapped_dense_rows(task: Task, seed: int, steps: int | None = None) -> float:
    model = learner(task, seed, steps).model_
    return task.cosine_accuracy(lambda x: model.preprocessor(torch.from_numpy(x))[0].numpy())


def learners_codes(task: Task, seed: int) -> float:
    return task.cosine_accuracy(learner(task, seed, steps=None).transform)


class ContrastiveAutoencoder(nn.Module):
    """A top-k autoencoder with the loss of CSR (Wen et al., 2025)."""

    def __init__(self, x: Tensor) -> None:
        super().__init__()
        n_features = x.shape[1]
        self.mean = x.mean(0)
        self.scale = (x - self.mean).norm(dim=1).mean()
        self.encoder = nn.Linear(n_features, LATENTS_PER_FEATURE * n_features)
        self.decoder = nn.Parameter(F.normalize(self.encoder.weight.detach()))
        self.idle_steps = torch.zeros(len(self.decoder))

    def codes(self, x: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            responses = self.encoder((torch.from_numpy(x) - self.mean) / self.scale)
        return strongest(responses, ACTIVE_LATENTS).numpy()

    def loss(self, both_views: Tensor) -> Tensor:
        x = (both_views - self.mean) / self.scale
        responses = self.encoder(x)
        codes = strongest(responses, ACTIVE_LATENTS)
        residual = x - codes @ self.decoder
        wider_residual = x - strongest(responses, 4 * ACTIVE_LATENTS) @ self.decoder

        self.idle_steps = torch.where(codes.any(0), 0, self.idle_steps + 1)
        dead_codes = strongest(responses * (self.idle_steps > STEPS_UNTIL_DEAD), AUXILIARY_LATENTS)
        auxiliary_residual = residual.detach() - dead_codes @ self.decoder
        return (
            mean_energy(residual)
            + WIDER_WEIGHT * mean_energy(wider_residual)
            + AUXILIARY_WEIGHT * mean_energy(auxiliary_residual)
            + CONTRASTIVE_WEIGHT * cdl.nt_xent(*codes.chunk(2), temperature=TEMPERATURE)
        )


def strongest(responses: Tensor, k: int) -> Tensor:
    values, indices = responses.topk(k)
    return torch.zeros_like(responses).scatter(1, indices, values.relu())


def mean_energy(x: Tensor) -> Tensor:
    return x.square().sum(1).mean()


def autoencoder(task: Task, seed: int) -> float:
    torch.manual_seed(seed)
    pairs = torch.from_numpy(np.stack([task.first, task.second]))
    network = ContrastiveAutoencoder(pairs.flatten(0, 1))
    optimizer = torch.optim.Adam(network.parameters(), AUTOENCODER_RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, AUTOENCODER_STEPS)
    for _ in range(AUTOENCODER_STEPS):
        batch = torch.randperm(len(task.first))[:AUTOENCODER_BATCH_PAIRS]
        optimizer.zero_grad()
        network.loss(pairs[:, batch].flatten(0, 1)).backward()
        optimizer.step()
        schedule.step()
        network.decoder.data = F.normalize(network.decoder.data)
    return task.cosine_accuracy(network.codes)


METHODS: dict[str, Callable[[Task, int], float]] = {
    "dense rows": dense_rows,
    "index, with pairs": index_with_pairs,
    "index, the same rows with no pairs": index_without_pairs,
    "index, all stored rows with no pairs": index_of_all_rows,
}
OTHER_METHODS: dict[str, Callable[[Task, int], float]] = {
    "index, with pairs but no NT-Xent": index_without_nt_xent,
    "dense rows, mapped in closed form": partial(mapped_dense_rows, steps=0),
    "dense rows, mapped after NT-Xent": mapped_dense_rows,
    "`DictionaryLearner`'s codes": learners_codes,
    "top-k autoencoder with CSR's loss": autoencoder,
}


def main() -> None:
    options = harness.options(__doc__, seeds=3, peers=1)
    warnings.simplefilter("ignore")
    splits = {
        name: harness.classification_set(options.data, name).as_float32()
        for name in harness.EMBEDDING_SETS
    }
    new_titles = [f"{name}, new classes" for name in splits]
    table = harness.Table("1-NN accuracy", *splits, *new_titles, "seconds")
    for title, method in (METHODS | OTHER_METHODS if options.peers else METHODS).items():
        means = []
        seconds = []
        for on_new_classes in (False, True):
            for split in splits.values():
                runs = [
                    harness.timed(method, make_task(split, seed, on_new_classes), seed)
                    for seed in range(options.seeds)
                ]
                means.append(float(np.mean([run.result for run in runs])))
                seconds.append(runs[-1].seconds)
        table.add(title, *means, seconds[0])


if __name__ == "__main__":
    main()
