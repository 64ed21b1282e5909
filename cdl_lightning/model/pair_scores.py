"""How often a row finds its partner among its ten best matches."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
from numpy import ndarray

from cdl_lightning.base.codes import Codes
from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import Rows

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

N_MATCHES = 10
MOST_SCORED_PAIRS = 2500
"""The work grows with the square of their number."""
# With no more candidates than this, the score says little.
_FEW_CANDIDATES = 3 * N_MATCHES

_Features: TypeAlias = "ndarray | csr_matrix"


@dataclass(frozen=True, eq=False)
class Retrieval:
    """The task that some pairs set: each query must find its partner among all the partners."""

    queries: ndarray
    candidates: ndarray
    """The different partners. Like the queries, they are raw rows."""
    partner_of_query: ndarray
    """Its position among the candidates."""

    @classmethod
    def of(cls, pairs: Rows) -> Self:
        """``pairs`` has the first row of each. Of too many, evenly spaced ones are used."""
        pairs = pairs[:: math.ceil(len(pairs) / MOST_SCORED_PAIRS)]
        return cls.between(pairs.raw().numpy(), pairs.partners().raw().numpy())

    @classmethod
    def between(cls, queries: ndarray, partners: ndarray) -> Self:
        _, first_positions, partner_of_query = np.unique(
            row_hashes(partners), return_index=True, return_inverse=True
        )
        return cls(queries, partners[first_positions], partner_of_query)

    @property
    def chance(self) -> float:
        """The share of the partners that random scores would find."""
        return min(1, N_MATCHES / len(self.candidates))

    def notes_on_chance(self) -> tuple[str, ...]:
        if len(self.candidates) > _FEW_CANDIDATES:
            return ()
        return (
            f"Only {len(self.candidates)} partner(s) are scored, so chance alone would give a "
            f"recall at 10 of {self.chance:.0%}.",
        )

    def is_found(self, scores: ndarray) -> ndarray:
        """For (queries, candidates) scores: whether each partner is among its query's best.

        A tie counts against the partner, so that equal scores find nothing.
        """
        partner_scores = np.take_along_axis(scores, self.partner_of_query[:, None], 1)
        return (scores >= partner_scores).sum(1) <= N_MATCHES

    def is_found_by_cosine(self, features: Callable[[ndarray], _Features]) -> ndarray:
        """The same, for the cosines between these features of the raw rows."""
        from sklearn.metrics.pairwise import cosine_similarity

        return self.is_found(cosine_similarity(features(self.queries), features(self.candidates)))

    def is_found_by_codes(self, encode: Callable[[ndarray], Codes]) -> ndarray:
        return self.is_found_by_cosine(lambda rows: encode(rows).to_csr())

    def recall_of_input(self) -> float:
        """The share that the rows find as they are, with zero for a missing entry."""
        return float(self.is_found_by_cosine(np.nan_to_num).mean())
