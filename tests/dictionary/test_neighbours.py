"""The metric under which the kNN graph is built."""

import numpy as np
import torch
from sklearn.decomposition import PCA
from sklearn.preprocessing import normalize

from cdl_lightning.data.rows import Rows
from cdl_lightning.dictionary.neighbours import Graph, best_metric


def test_plain_clusters_get_the_cosine_on_40_half_whitened_components():
    rng = np.random.default_rng(0)
    x = rng.standard_normal((20, 120)).repeat(20, axis=0) + rng.standard_normal((400, 120))
    pca = PCA(40, svd_solver="full")
    expected = normalize(pca.fit_transform(normalize(x)) * pca.explained_variance_**-0.25)

    rows = Rows(x)
    points = best_metric(rows, None, rng)(rows)
    np.testing.assert_allclose(points @ points.T, expected @ expected.T, atol=1e-3)
    assert Graph(points).neighbours.shape == (400, 10)


def test_images_of_shifted_stripes_are_compared_by_their_edges():
    """The stripes have ten directions. Their phases and frequencies are random."""
    kinds = torch.arange(200) % 10
    angles = (torch.pi * kinds / 10)[:, None, None]
    steps = torch.arange(16.0)
    across = angles.cos() * steps + angles.sin() * steps[:, None]
    stripes = torch.sin((0.6 + torch.rand(200, 1, 1)) * across + 7 * torch.rand(200, 1, 1))
    rows = Rows(stripes.flatten(1).numpy())
    metric = best_metric(rows, (16, 16), np.random.default_rng(0))
    assert len(metric.mean) == 8 * 6 * 6
    neighbours = Graph(metric(rows)).neighbours
    assert (kinds[neighbours] == kinds[:, None]).float().mean() > 0.7
