"""A data set of pairs: its rows, their partners after them, and the groups that keep both together.

A split must put no row on both of its sides, even if that row is in many pairs. So a row, its
copies and its partners form one group. Pairs can chain all rows together, though, and then nothing
could be held out. Groups therefore stop growing at a certain size, and a pair whose rows end up on
different sides of the split is used on neither.
"""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy import ndarray

from cdl_lightning.data.dataset import Dataset, check_and_hash, find_originals
from cdl_lightning.data.rows import NO_PARTNER, Rows
from cdl_lightning.data.schema import Block, RowSource

# Pairs join groups only up to this share of the different rows, within these bounds in rows.
_LARGEST_JOINED_SHARE = 0.005
_JOINING_BOUNDS = (8, 32)


class StackedRows:
    """The rows of one source and then those of another, without a copy of either."""

    def __init__(self, first: RowSource, second: RowSource) -> None:
        self.first = first
        self.second = second
        self.shape = (len(first) + len(second), first.shape[1])
        first_row = np.arange(1)
        self.dtype = np.result_type(first[first_row].dtype, second[first_row].dtype)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, index: ndarray) -> ndarray:
        rows = np.empty((len(index), self.shape[1]), self.dtype)
        is_first = index < len(self.first)
        if is_first.any():
            rows[is_first] = self.first[index[is_first]]
        if not is_first.all():
            rows[~is_first] = self.second[index[~is_first] - len(self.first)]
        return rows


def paired_rows(rows: Rows, partners: RowSource, owners: ndarray | None = None) -> Rows:
    """All ``rows`` of a source, and after them their ``partners``, which get the same labels.

    ``owners`` has the number of each partner's row. By default every row has one, in order.
    """
    if owners is None:
        owners = rows.index
    all_partners = np.full(len(rows) + len(owners), NO_PARTNER)
    all_partners[owners] = len(rows) + np.arange(len(owners))
    targets = np.concatenate([rows.all_targets, rows.all_targets[owners]])
    return Rows(StackedRows(rows.source, partners), targets).changed(all_partners=all_partners)


def with_partners(
    dataset: Dataset, partners: Block, name: str, owners: ndarray | None = None
) -> Dataset:
    """The data set of pairs whose first rows are those of ``dataset``.

    Args:
        dataset: Plain rows, from ``Dataset.checked``. No split divides their named groups.
        partners: Rows of the same width.
        name: What messages call the partners.
        owners: As for ``paired_rows``.
    """
    if owners is None:
        owners = dataset.rows.index
    try:
        partner_hashes = check_and_hash(Rows(partners.rows), dataset.schema)
    except ValueError as error:
        raise ValueError(f"{name}: {error}") from None
    assert dataset.hashes is not None
    if np.array_equal(dataset.hashes[owners], partner_hashes):
        raise ValueError(f"every row of {name} equals its own partner, so the pairs show nothing")
    hashes = np.concatenate([dataset.hashes, partner_hashes])

    rows = paired_rows(dataset.rows, partners.rows, owners)
    rows = rows.changed(originals=find_originals(rows, hashes))
    # Pairs often come sorted by topic, which would pass for an order in time.
    named_groups = None if dataset.rows.in_time_order else dataset.rows.all_groups
    groups = _groups_of_pairs(rows, len(dataset.rows), named_groups)
    return replace(
        dataset,
        rows=rows.changed(all_groups=groups),
        checksum=zlib.crc32(hashes.data),
        hashes=hashes,
        ids=_both(dataset.ids, partners.ids),
        texts=_both(dataset.texts, partners.texts),
        notes=dataset.notes + partners.notes + _notes_on_merging(named_groups, groups),
        ignored=(),
        kind="pairs",
    )


def _notes_on_merging(named_groups: ndarray | None, groups: ndarray) -> tuple[str, ...]:
    if named_groups is None:
        return ()
    n_named = len(np.unique(named_groups))
    n_left = len(np.unique(groups))
    if n_left > n_named / 2:
        return ()
    return (
        f"The {n_named:,} groups share rows that must stay together, and so count as {n_left:,}.",
    )


def _both(first: Sequence[str] | None, second: Sequence[str] | None) -> list[str] | None:
    if first is None or second is None:
        return None
    return [*first, *second]


def _groups_of_pairs(rows: Rows, n_first_rows: int, named_groups: ndarray | None) -> ndarray:
    """Each row's group. ``named_groups`` are those of the rows that come before the partners."""
    pairs = rows.pairs()
    owners = pairs.index
    partners = pairs.partners().index
    originals = rows.groups

    # These links always hold: to a row's original, from a row that is in only one pair to the other
    # row of that pair, and to the first row of a named group.
    n_occurrences = np.bincount(originals)[originals]
    if named_groups is None:
        is_firm = (n_occurrences[owners] == 1) | (n_occurrences[partners] == 1)
    else:  # A partner that many share must not join their groups, so only its first pair counts.
        is_firm = originals[partners] == partners
    links = [np.stack([rows.index, originals]), np.stack([owners, partners])[:, is_firm]]
    if named_groups is not None:
        _, first_rows, group_of_row = np.unique(
            named_groups, return_index=True, return_inverse=True
        )
        links.append(np.stack([np.arange(n_first_rows), first_rows[group_of_row]]))
    groups = _connected_components(np.hstack(links), len(rows))

    sizes = np.bincount(groups[originals == rows.index])
    is_between_groups = groups[owners] != groups[partners]
    other_links = np.stack([groups[owners], groups[partners]])[:, is_between_groups]
    return _joined_while_small(other_links, sizes)[groups]


def _connected_components(links: ndarray, n_nodes: int) -> ndarray:
    """Each node's component, in the graph with these (2, n_links) links."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), shape=(n_nodes, n_nodes))
    return connected_components(graph, directed=False)[1]


def _joined_while_small(links: ndarray, group_sizes: ndarray) -> ndarray:
    """Each group's new number, after each link has joined its two groups if they are small."""
    parents = list(range(len(group_sizes)))
    sizes = group_sizes.tolist()
    largest_size = int(np.clip(_LARGEST_JOINED_SHARE * sum(sizes), *_JOINING_BOUNDS))

    def root(group: int) -> int:
        while parents[group] != group:
            group = parents[group]
        return group

    for first, second in links.T.tolist():
        kept, joining = sorted([root(first), root(second)])
        if kept != joining and sizes[kept] + sizes[joining] <= largest_size:
            parents[joining] = kept
            sizes[kept] += sizes[joining]
    return np.array([root(group) for group in range(len(parents))])
