"""The held-out score of a fit on pairs."""

import numpy as np

from cdl_lightning.data.rows import Rows
from cdl_lightning.data.split import Split
from cdl_lightning.model.pair_scores import MOST_SCORED_PAIRS, N_MATCHES, Retrieval
from cdl_lightning.training.evaluation import Measured, accuracy_interval, score
from cdl_lightning.training.state import FitState, Outcome

# With no more candidates than this, the score says little.
_FEW_CANDIDATES = 3 * N_MATCHES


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
    return Outcome(measured={"held_out": held_out}, notes=notes_on_candidates(retrieval))


def new_pairs(split: Split) -> Rows:
    """Held-out pairs that share no row with training. A validation loader may have others."""
    pairs = split.held_out.pairs()
    trained = split.train.original_numbers()
    is_known = np.isin(pairs.original_numbers(), trained)
    is_known |= np.isin(pairs.partners().original_numbers(), trained)
    return pairs[~is_known][:MOST_SCORED_PAIRS]


def recall_score(pairs: Rows, retrieval: Retrieval, is_found: np.ndarray) -> Measured:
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


def notes_on_candidates(retrieval: Retrieval) -> tuple[str, ...]:
    n_candidates = len(retrieval.candidates)
    if n_candidates > _FEW_CANDIDATES:
        return ()
    chance = min(1, N_MATCHES / n_candidates)
    return (
        f"Only {n_candidates} partner(s) are held out, so chance alone would give a recall at 10 "
        f"of {chance:.0%}.",
    )
