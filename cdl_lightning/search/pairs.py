"""An index's map and codec, learned from pairs by the pipeline of the task "features"."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.data.pairs import with_partners
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.data.preprocessing.steps import UnitLength
from cdl_lightning.data.rows import Rows
from cdl_lightning.jobs.recipe import Recipe
from cdl_lightning.model.pair_scores import Retrieval
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.reading import from_memory
from cdl_lightning.search import learning
from cdl_lightning.search.codec import Codec
from cdl_lightning.search.vectors import mapped_unit_rows
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.pair_evaluation import new_pairs, notes_on_recall, recall_score

_HELD_OUT_SHARE = 0.1


class LearnedFromPairs(NamedTuple):
    preprocessor: Preprocessor
    learned: learning.LearnedCodec
    summary: Json
    """The model's, but with the held-out score of the index's own search."""


def learn_from_pairs(x: Tensor, partners: Tensor, n_bytes: int, seed: int) -> LearnedFromPairs:
    """Both inputs are unit rows. The map and the atoms are learned without the held-out pairs."""
    first = Dataset.checked(from_memory(x))
    dataset = with_partners(first, from_memory(partners), "paired")
    options = DataOptions(
        val_fraction=min(_HELD_OUT_SHARE, learning.MOST_HELD_OUT_ROWS / len(dataset.rows)),
        preprocessing=Preprocessing(centre=True, pair_map=True),
        seed=seed,
    )
    split = options.split(dataset)
    size = learning.dictionary_size(len(dataset.rows.distinct()), x.shape[1], n_bytes)
    recipe = Recipe(n_atoms=size.n_atoms, sparsity=size.sparsity, refine_iter=learning.KSVD_PASSES)
    model = recipe.fit_quietly(dataset, options)
    preprocessor = replace(model.preprocessor, steps=(UnitLength(), *model.preprocessor.steps))

    def mapped(rows: Rows) -> Tensor:
        return mapped_unit_rows(rows.raw(), preprocessor)

    rng = np.random.default_rng(seed)
    held_out = split.held_out.distinct().sample(rng, learning.MOST_HELD_OUT_ROWS)
    train = split.train.distinct().sample(rng, learning.n_training_rows_to_tune(len(held_out)))
    learned = learning.tune_codec(
        n_bytes, torch.zeros(x.shape[1]), model.atoms.float(), mapped(held_out), mapped(train)
    )

    summary = model.summary
    if summary["held_out"]:
        pairs = new_pairs(split)
        retrieval = Retrieval.of(pairs)
        is_found = _is_found_by_search(learned.codec, preprocessor, retrieval)
        notes_on_model = notes_on_recall(retrieval, summary["held_out"])
        summary["held_out"] = recall_score(pairs, retrieval, is_found)
        summary["notes"] = [note for note in summary["notes"] if note not in notes_on_model]
        summary["notes"] += notes_on_recall(retrieval, summary["held_out"])
    return LearnedFromPairs(preprocessor, learned, summary)


def _is_found_by_search(
    codec: Codec, preprocessor: Preprocessor, retrieval: Retrieval
) -> np.ndarray:
    """As in a search, the queries stay dense and the partners are stored."""
    queries = mapped_unit_rows(torch.from_numpy(retrieval.queries), preprocessor)
    candidates = mapped_unit_rows(torch.from_numpy(retrieval.candidates), preprocessor)
    scores = queries.numpy() @ codec.unpack(codec.encode(candidates).codes).T
    return retrieval.is_found(scores)
