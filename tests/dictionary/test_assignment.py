from itertools import permutations

import numpy as np
import pytest

from cdl_lightning.data.labels import encode_labels
from cdl_lightning.dictionary.groups import assign_atoms, share_atoms


@pytest.mark.parametrize("seed", range(5))
def test_hungarian_is_the_best_of_all_assignments(seed):
    usage = np.random.default_rng(seed).random((3, 6))
    best = max(usage[groups, range(6)].sum() for groups in set(permutations([0, 1, 1, 2, 2, 2])))
    assert usage[assign_atoms(usage, [1, 2, 3]), range(6)].sum() == pytest.approx(best)


def test_greedy_lets_the_first_class_choose_first():
    usage = np.array([[5, 4], [9, 0]])
    assert assign_atoms(usage, [1, 1], "greedy").tolist() == [0, 1]
    assert assign_atoms(usage, [1, 1]).tolist() == [1, 0]


@pytest.mark.parametrize(
    ("n_atoms", "sizes", "quotas"),
    [(10, [9, 9, 9], [3, 3, 4]), (12, [2, 90, 50], [2, 5, 5]), (8, [1, 2], [4, 4])],
)
def test_quotas(n_atoms, sizes, quotas):
    assert share_atoms(n_atoms, np.array(sizes)).tolist() == quotas


@pytest.mark.parametrize(
    ("y", "classes", "targets"),
    [
        ([7, 3, 7], [3, 7], [1, 0, 1]),
        ([7, -1, 3], [3, 7], [1, -1, 0]),
        ([1, -1, 1], [-1, 1], [1, 0, 1]),
        ([-2, -1, 1], [-2, -1, 1], [0, 1, 2]),
        (["b", float("nan"), "", "a"], ["a", "b"], [1, -1, -1, 0]),
        (np.array([2.0, np.nan, 1.0]), [1, 2], [1, -1, 0]),
    ],
)
def test_labels(y, classes, targets):
    assert [part.tolist() for part in encode_labels(y)] == [classes, targets]


def test_minus_one_beside_zero_and_one_is_ambiguous():
    with pytest.raises(ValueError, match="unlabelled=None"):
        encode_labels([-1, 0, 1])
    assert [len(encode_labels([-1, 0, 1], marker)[0]) for marker in (None, -1)] == [3, 2]
