"""Drawing a positive for each row, where the user has given no pairs."""

import numpy as np
from numpy import ndarray

from cdl_lightning.data.dataset import row_hashes
from cdl_lightning.data.rows import NO_PARTNER, Rows
from cdl_lightning.dictionary.neighbours import Graph, Metric, best_metric

# Neighbours are sought within a sample of this size, so that the search is linear in the rows.
NEIGHBOUR_POOL = 12_000
# On fewer rows a long walk would stray into other clusters.
_FEWEST_ROWS_FOR_LONG_WALKS = 2000
# A row's positive is the end of a random walk of so many steps on the kNN graph.
_SHORT_WALK = 2
_LONG_WALK = 4


class ClassPartners:
    """Draws another random row of the same class, from among ``rows``.

    A row that has no label, or whose class has no other row, is its own partner.
    """

    def __init__(self, rows: Rows) -> None:
        members = rows.labelled().distinct()
        self.sorted_rows = members[np.argsort(members.targets, kind="stable")]
        self.sorted_targets = self.sorted_rows.targets

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        if rows.source is self.sorted_rows.source:
            return rows.at(self._draw(rows, rng, fallback=rows.index))
        return self._for_loader_batch(rows, rng)

    def _for_loader_batch(self, batch: Rows, rng: np.random.Generator) -> Rows:
        """The batch may have fresh transforms, so partners within it are preferred."""
        in_batch = ClassPartners(batch)(batch, rng)
        lone_positions = np.flatnonzero(in_batch.index == batch.index)
        drawn = self._draw(batch[lone_positions], rng, fallback=NO_PARTNER)
        is_found = drawn != NO_PARTNER
        if not is_found.any():
            return in_batch
        raw = in_batch.raw().double().numpy()
        raw[lone_positions[is_found]] = self.sorted_rows.at(drawn[is_found]).raw().numpy()
        return Rows(raw, batch.targets).preprocessed(batch.preprocessor)

    def _draw(self, rows: Rows, rng: np.random.Generator, fallback: ndarray | int) -> ndarray:
        """Each row's partner, by its number in the source; ``fallback`` for a row with none."""
        starts = np.searchsorted(self.sorted_targets, rows.targets, "left")
        sizes = np.searchsorted(self.sorted_targets, rows.targets, "right") - starts
        if not sizes.any():
            return np.broadcast_to(fallback, len(rows)).copy()

        def members_at(places: ndarray) -> Rows:
            return self.sorted_rows[np.where(sizes > 0, starts + places % sizes.clip(1), 0)]

        # A row that draws itself moves on to one of the others, each of which is equally likely.
        places = rng.integers(sizes.clip(1))
        is_itself = _are_same(rows, members_at(places))
        places += is_itself * rng.integers(1, sizes.clip(2))
        return np.where(sizes > is_itself, members_at(places).index, fallback)


def _are_same(rows: Rows, others: Rows) -> ndarray:
    """Whether each row is the other at its position, or a copy of it."""
    if rows.source is others.source:
        return rows.original_numbers() == others.original_numbers()
    return row_hashes(rows.raw().numpy()) == row_hashes(others.raw().numpy())


def notes_on_classes(rows: Rows) -> tuple[str, ...]:
    """A note if most of these training rows have no other row of their class."""
    targets = rows.distinct().targets
    class_sizes = np.bincount(targets[targets >= 0])
    n_alone = len(targets) - class_sizes[class_sizes > 1].sum()
    if n_alone <= len(targets) / 2:
        return ()
    return (
        f"{n_alone:,} of the {len(targets):,} training rows have no label or no other row of their "
        "class, so with positives='class' each is its own positive.",
    )


class NearPartners:
    """Draws the end of a short random walk over the kNN graph of ``rows``.

    ``rows`` must be in their source's order. Without a ``metric``, the best one is chosen.
    """

    def __init__(
        self,
        rows: Rows,
        image_shape: tuple[int, ...] | None,
        rng: np.random.Generator,
        metric: Metric | None = None,
    ) -> None:
        candidates = rows.distinct()
        if len(candidates) <= 2:  # They would make no graph.
            candidates = rows
        size = min(len(candidates), NEIGHBOUR_POOL)
        self.pool = candidates[np.sort(rng.choice(len(candidates), size, replace=False))]
        self.metric = metric or best_metric(self.pool, image_shape, rng)
        self.graph = Graph(self.metric(self.pool))
        self.n_hops = _LONG_WALK if size >= _FEWEST_ROWS_FOR_LONG_WALKS else _SHORT_WALK

    def __call__(self, rows: Rows, rng: np.random.Generator) -> Rows:
        neighbours = self._neighbours_in_pool(rows)
        for _ in range(self.n_hops):
            choices = rng.integers(self.graph.k, size=len(rows))
            reached = neighbours[np.arange(len(rows)), choices]
            neighbours = self.graph.neighbours[reached]
        return self.pool[reached]

    def _neighbours_in_pool(self, rows: Rows) -> np.ndarray:
        """The graph has those of the pool's own rows; any other row's are searched for."""
        positions = np.searchsorted(self.pool.index, rows.index).clip(0, len(self.pool) - 1)
        neighbours = self.graph.neighbours[positions]
        is_outside = self.pool.index[positions] != rows.index
        if rows.source is not self.pool.source:
            is_outside[:] = True
        if is_outside.any():
            neighbours[is_outside] = self.graph.nearest(self.metric(rows[is_outside]))
        return neighbours
