"""The shortcuts for plain arrays give the answers and the errors of the general way."""

import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import make_blobs

import cdl_lightning as cdl


@pytest.fixture(scope="module")
def rows():
    blobs, _ = make_blobs(403, n_features=7, centers=5, cluster_std=3, random_state=0)
    return blobs * [1, 10, 100, 1, 1, 0.01, 1] + 1000


@pytest.fixture(scope="module")
def clusterer(rows):
    return cdl.DictionaryClusterer(5, random_state=0).fit(rows)


def test_the_cluster_is_the_most_probable_one(clusterer, rows):
    with_gaps = rows.copy()
    with_gaps[::9, 2] = np.nan
    with_gaps[5] = np.nan
    for x in (rows, rows[:1], rows[::2], rows[::-1][:1], rows.astype("f"), with_gaps):
        np.testing.assert_array_equal(clusterer.predict(x), clusterer.predict_proba(x).argmax(1))


@pytest.mark.parametrize("value", [np.inf, 1e17])
def test_an_infinite_value_is_named(clusterer, rows, value):
    x = rows.copy()
    x[77, 3] = value
    with pytest.raises(ValueError, match="row 77, column 3"):
        clusterer.predict(x)


def test_another_width_is_refused_and_lost_names_are_noticed(clusterer, rows):
    with pytest.raises(ValueError, match="6 features"):
        clusterer.predict(rows[:, :6])
    named = cdl.DictionaryClusterer(5).fit(pd.DataFrame(rows).add_prefix("x"))
    with pytest.warns(UserWarning, match="feature names"):
        named.predict(rows)


@pytest.mark.parametrize("estimator", [cdl.DictionaryClassifier, cdl.DictionaryDetector])
def test_answers_leave_the_user_s_array_alone(rows, estimator):
    levels = np.arange(len(rows)) % 3
    frame = pd.DataFrame(rows).add_prefix("x").assign(kind=pd.Categorical(levels))
    model = estimator(random_state=0).fit(frame, rows[:, 0] > 1000).model_
    block = model.read(frame)
    x = np.array(block.rows, float)
    x[0, -1] = -1  # This stands for a level that training did not have.
    x[1, 0] = np.nan
    before = x.copy()
    for answer in (model.predict, model.explain):
        answer(type(block)(x, block.schema))
    np.testing.assert_array_equal(x, before)


@pytest.mark.filterwarnings("error:.*no clear clusters")
@pytest.mark.parametrize("n_rows", [60, 90])
def test_two_distant_blobs_of_few_rows_are_clear(n_rows):
    sizes = [2 * n_rows // 3, n_rows // 3]
    x, _ = make_blobs(sizes, centers=[[0, 0], [20, 20]], random_state=0)
    assert cdl.DictionaryClusterer(random_state=0).fit(x).n_clusters_ == 2
