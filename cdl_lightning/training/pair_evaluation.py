"""The held-out score of a fit on pairs."""

import numpy as np

from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.model.pair_scores import MOST_SCORED_PAIRS, Retrieval
from cdl_lightning.model.tensor_file import Json
from cdl_lightning.training.evaluation import accuracy_interval, score
from cdl_lightning.training.state import FitState, Outcome


def evaluate_pairs(state: FitState) -> Outcome:
    """How often the code of a held-out row has its partner's among the ten nearest."""
    if state.data.trains_on_held_out:
        reason = "Pretraining has seen all pairs, so there is no score: give a validation loader."
        return Outcome(measured={"result": reason})
    pairs = new_pairs(state.split)
    if not len(pairs):
        return Outcome(measured={"result": "There is no score, as no new pairs were held out."})

    retrieval = Retrieval.of(pairs)
    held_out = recall_score(pairs, retrieval, retrieval.is_found_by_codes(state.model.encode))
    return Outcome(measured={"held_out": held_out}, notes=notes_on_recall(retrieval, held_out))


def new_pairs(split: Split) -> Rows:
    """Held-out pairs that share no row with training. A validation loader may have others."""
    pairs = split.held_out.pairs()
    trained = split.train.original_numbers()
    is_known = np.isin(pairs.original_numbers(), trained)
    is_known |= np.isin(pairs.partners().original_numbers(), trained)
    return pairs[~is_known][:MOST_SCORED_PAIRS]


def recall_score(pairs: Rows, retrieval: Retrieval, is_found: np.ndarray) -> Json:
    """The entry ``held_out`` of a summary, given whether each of the pairs was found."""
    result = score(
        pairs,
        measure="recall at 10",
        value=is_found.mean(),
        interval=accuracy_interval(is_found, pairs, pairs.weights),
        baseline="the rows as they are",
        baseline_value=retrieval.recall_of_input(),
    )
    return result | {"rows": len(pairs), "unit": "pairs", "split": "pairs"}


def notes_on_recall(retrieval: Retrieval, held_out: Json) -> tuple[str, ...]:
    """A note if the score says little, or shows that the fit has not helped."""
    if notes := retrieval.notes_on_chance():
        return notes
    lowest, highest = held_out["interval"]
    if held_out["baseline_value"] > highest:
        return (
            f"The codes find {held_out['value']:.0%} of the held-out partners, and the rows as "
            f"they are {held_out['baseline_value']:.0%}: give more pairs, or let a code be larger.",
        )
    if lowest <= retrieval.chance:
        return (
            "The held-out partners are found no more often than by chance. Is row i of one input "
            "the partner of row i of the other?",
        )
    return ()
