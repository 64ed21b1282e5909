"""The steps of label propagation, and when its pseudo-labels are used."""

import numpy as np
import pytest
import torch
from scipy import sparse

import cdl_lightning as cdl
from cdl_lightning.data.split import Split
from cdl_lightning.jobs.classification import pseudo_labels
from cdl_lightning.jobs.classification.pseudo_labels import propagate_labels, pseudo_label


def two_classes(n_rows=300, every=2, n_labels=10, apart=3.0):
    """Gaussians, one row in ``every`` of class 1; their classes; and a few of each as labels."""
    y = (np.arange(n_rows) % every == 0).astype(int)
    x = np.random.default_rng(0).standard_normal((n_rows, 4))
    x[:, 0] += apart * (y - 0.5)
    labelled = [np.flatnonzero(y == target)[:n_labels] for target in (0, 1)]
    return x, y, np.where(np.isin(np.arange(n_rows), labelled), y, -1)


def split_of(x, targets):
    dataset = cdl.VectorDataModule(x, targets, unlabelled=-1).dataset
    return dataset, Split.draw(dataset.rows, 0.2, 0)


def pseudo_labels_for(dataset, split, accuracy_to_match=0.0):
    return pseudo_label(dataset, split, cdl.Preprocessing(), accuracy_to_match, seed=0)


def test_there_are_none_unless_most_rows_are_unlabelled():
    x, _, targets = two_classes(n_rows=100, n_labels=26)
    assert pseudo_labels_for(*split_of(x, targets)) is None


def test_the_graph_holds_all_labelled_rows_and_no_more_than_its_limit(monkeypatch):
    monkeypatch.setattr(pseudo_labels, "_GRAPH_ROWS", 100)
    x, _, targets = two_classes()
    final = pseudo_labels_for(*split_of(x, targets)).final
    assert 60 < (final >= 0).sum() <= 100
    assert (final == targets)[targets >= 0].all()


def test_the_most_confident_seven_tenths_get_a_label():
    x, y, targets = two_classes()
    likeliest, confident = propagate_labels(torch.from_numpy(x).float(), targets)
    has_label = confident >= 0
    assert has_label.mean() == pytest.approx(0.7, abs=0.01)
    assert (confident == y)[has_label].mean() > (likeliest == y).mean() + 0.02


def test_propagation_approaches_its_fixed_point():
    """An unlabelled row's probabilities are 0.9 times its neighbour's plus 0.1 times its start."""
    chain = sparse.csr_array(np.eye(3)[[0, 0, 1]])
    start = np.array([[1.0, 0], [0, 1], [0, 1]])
    probabilities = pseudo_labels._diffuse(start, chain, np.array([True, False, False]))
    np.testing.assert_allclose(probabilities[:, 0], [1, 0.9, 0.81])


def test_each_of_three_rounds_builds_its_graph_on_newly_whitened_rows(monkeypatch):
    """The second column is noise, which whitening shrinks more as more rows have a class."""
    noise_shares = []
    transition_matrix = pseudo_labels._transition_matrix

    def record(points):
        noise_shares.append(float(points[:, 1].square().mean()))
        return transition_matrix(points)

    monkeypatch.setattr(pseudo_labels, "_transition_matrix", record)
    x, _, targets = two_classes(n_labels=5, apart=8.0)
    points = torch.from_numpy(x * [1, 3, 1, 1]).float()
    propagate_labels(points, targets)
    unwhitened_share = float(torch.nn.functional.normalize(points)[:, 1].square().mean())
    assert len(noise_shares) == 3
    assert noise_shares[2] < noise_shares[0] < unwhitened_share


@pytest.mark.parametrize(("every", "share", "tolerance"), [(10, 0.1, 0.05), (2, 0.5, 0)])
def test_estimated_class_shares_count_only_if_they_clearly_differ(every, share, tolerance):
    x, _, targets = two_classes(every=every, apart=5.0)
    shares = pseudo_labels._class_shares(torch.from_numpy(x), torch.from_numpy(targets))
    assert shares[1] == pytest.approx(share, abs=tolerance)


@pytest.mark.parametrize(("n_labels", "are_used"), [(20, True), (21, False)])
def test_few_labels_reject_propagation_only_by_two_standard_errors(n_labels, are_used):
    """Propagation is always right here, and so falls just short of the accuracy to match."""
    x, _, targets = two_classes(n_labels=n_labels, apart=10.0)
    labels = pseudo_labels_for(*split_of(x, targets), accuracy_to_match=1.01)
    assert (labels is not None) == are_used


def test_the_labels_for_validation_do_not_depend_on_the_held_out_labels():
    x, _, targets = two_classes()
    dataset, split = split_of(x, targets)
    flipped = np.where(split.is_held_out & (targets >= 0), 1 - targets, targets)
    honest = pseudo_labels_for(dataset, split)
    misled = pseudo_labels_for(dataset, split.relabelled(flipped))
    is_training = ~split.is_held_out
    assert (honest.for_validation == misled.for_validation)[is_training].all()
    assert (honest.final != misled.final)[is_training].any()
