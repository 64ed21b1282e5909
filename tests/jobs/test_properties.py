"""What must hold of any table: its units, its order and repeated rows change no verdict."""

import numpy as np
import pytest

import cdl_lightning as cdl

ESTIMATORS = {
    "classifier": lambda: cdl.DictionaryClassifier(random_state=0),
    "detector": lambda: cdl.DictionaryDetector(random_state=0),
    "clean detector": lambda: cdl.DictionaryDetector(novelty=True, random_state=0),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ESTIMATORS)
def test_verdicts_do_not_depend_on_how_a_table_is_laid_out(name, seed):
    rng = np.random.default_rng(seed)
    width = rng.integers(3, 9)
    y = rng.integers(3, size=1300)
    x = rng.standard_normal((1300, width)) + 2 * rng.standard_normal((3, width))[y]
    x[:, 0] = np.exp(x[:, 0] / 2)  # A skewed column.
    x[:, 1] = x[:, 1] > 0  # A column of two values.

    def verdicts(rows=slice(300), columns=slice(None), units=1):
        """The answers for the last 1,000 rows, after a fit on these of the first 300."""
        table = (x * units)[:, columns]
        return ESTIMATORS[name]().fit(table[rows], y[rows]).predict(table[300:])

    plain = verdicts()
    assert len(set(plain)) > 1
    assert (verdicts(units=10.0 ** rng.integers(-6, 7, width)) == plain).mean() > 0.96
    assert (verdicts(rows=rng.permutation(300)) == plain).mean() > 0.96
    assert (verdicts(columns=rng.permutation(width)) == plain).mean() > 0.96
    assert (verdicts(rows=np.arange(900) % 300) == plain).mean() > 0.96
