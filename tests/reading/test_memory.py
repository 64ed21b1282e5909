import datetime as dt
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

from cdl_lightning.data.schema import Column, Schema
from cdl_lightning.reading import Layout, from_memory

COLUMNS = {
    "id": [7, 8, 9],
    "n": [1, None, 3],
    "flag": [True, None, False],
    "town": ["b", None, "a"],
    "day": [dt.date(2024, 1, 1), None, dt.date(2024, 1, 3)],
    "v": [[1.0, 2.0], None, [3.0, 4.0]],
}
ROWS = [[1, 1, 1, 1, 0, 1, 2], [np.nan] * 7, [3, 0, 0, 3, 2, 3, 4]]
SCHEMA = Schema.of_table(
    (Column("n", "left out"), Column("x"), Column("c", "category", ("a", "b")))
)


@pytest.mark.parametrize(
    "frame",
    [
        pd.DataFrame(COLUMNS, index=pd.Index([5, 3, 4], name="key")),
        pd.DataFrame(COLUMNS).convert_dtypes().astype({"town": "category", "day": "M8[s]"}),
        pl.DataFrame(COLUMNS),
        pl.DataFrame(COLUMNS, schema_overrides={"town": pl.Categorical}),
        pa.table(COLUMNS),
    ],
)
def test_frames_keep_every_row(frame):
    data = from_memory(frame)
    np.testing.assert_array_equal(data.rows, ROWS)
    layout = Layout(schema=data.schema)
    np.testing.assert_array_equal(from_memory(frame[1:2], layout).rows, ROWS[1:2])
    assert from_memory(frame[:0], layout).rows.shape == (0, 7)


def test_new_rows_by_position():
    layout = Layout(schema=SCHEMA)
    x = np.array([[2.5, 1.0]])
    assert from_memory(x, layout).rows is x
    objects = np.array([["any", 2.5, "B"]], object)
    for rows in ([[9, 2.5, 1]], objects, objects[:, 1:], objects.tolist(), pd.DataFrame(objects)):
        assert from_memory(rows, layout).rows.tolist() == x.tolist()
    for rows in (np.ones((1, 4)), np.ones(2), objects[:, :1], sparse.eye(4)):
        with pytest.raises(ValueError, match="expected rows of 2 features, got shape"):
            from_memory(rows, layout)


def test_a_model_of_arrays_takes_a_frame_s_columns_as_they_come():
    frame = pd.DataFrame({"b": range(30), "id": 1.5})
    assert from_memory(frame, Layout(schema=Schema((2,)))).rows.tolist() == frame.values.tolist()


def test_sparse_rows_are_dense_a_block_at_a_time():
    rows = from_memory(sparse.eye_array(10**6, 10**5)).rows
    assert len(rows) == 10**6
    assert rows[np.array([7, 2])].argmax(1).tolist() == [7, 2]


def test_complex_numbers_are_refused():
    for x in (pd.DataFrame({"a": [1j, 2]}), np.ones((2, 2), complex)):
        with pytest.raises(ValueError, match="real numbers"):
            from_memory(x)


def test_an_estimator_fits_without_importing_lightning_or_the_compiler():
    code = (
        "import sys, torch, cdl_lightning as cdl;"
        "cdl.DictionaryLearner(steps=2).fit(torch.rand(50, 8));"
        "assert not {'lightning', 'torch._dynamo'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_importing_is_light():
    heavy = "{'pandas', 'sklearn', 'pyarrow', 'h5py', 'charset_normalizer'}"
    code = f"import sys, cdl_lightning.reading; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
