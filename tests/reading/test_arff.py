"""ARFF, where Weka's ArffLoader decides what a file means."""

from pathlib import Path

import numpy as np
import pytest

from cdl_lightning.data.dataset import Dataset
from cdl_lightning.reading import Layout, read


def arff(types, rows, **layout):
    """Read a file whose attributes are called a, b, c and so on."""
    head = "".join(f"@attribute {name} {kind}\n" for name, kind in zip("abcd", types, strict=False))
    Path("t.arff").write_text(f"@relation r\n{head}@data\n{rows}")
    return read("t.arff", Layout(**layout))


def test_a_range_after_a_numeric_type_is_passed_over():
    block = arff(["integer [1,10]", "REAL [0.0, 1.0] % share"], "3,0.5\n11,1\n")
    assert block.rows.tolist() == [[3, 0.5], [11, 1]]


def test_a_comment_starts_anywhere_outside_quotes():
    block = arff(["real", "{x,'5%'}"], "1,x% note\n2,'5%'%it's\n3,x\n", label="b")
    assert block.labels == ["x", "5%", "x"]


def test_only_a_bare_question_mark_is_missing():
    block = arff(["real", "{'?',NA,x}"], "1,'?'\n2,?\n3,NA\n4,'?'\n")
    assert block.schema.table[1].levels == ("?", "NA")
    np.testing.assert_array_equal(block.rows[:, 1], [0, np.nan, 1, 0])
    np.testing.assert_array_equal(read("t.arff", Layout(schema=block.schema)).rows, block.rows)


def test_escapes_are_those_of_java():
    block = arff(["real", "string"], r"1,'a\nb\t\101\\n\'\%'", label="b")
    assert block.labels == ["a\nb\tA\\n'%"]


def test_weights_train_a_classifier():
    rows = "1,p,{5}\n{0 2}, {5}\n3,q\n4,q {0}\n{0 5, 1 q}\n"
    block = arff(["real", "{p,q}"], rows, label="b")
    assert block.rows[:, 0].tolist() == [1, 2, 3, 5]
    assert "1 row(s) with a weight of 0" in block.notes[1]
    assert Dataset.checked(block).class_weights.tolist() == [1, 0.2]


@pytest.mark.parametrize(
    ("java_format", "cell"),
    [
        ("yyyy-MM-dd'T'HH:mm:ssZ", "2024-03-01T10:00:00+0200"),
        ("dd.MM.yyyy HH:mmXXX", "01.03.2024 03:00-05:00"),
        ("dd.MM.yyyy HH:mmX", "01.03.2024 09:00+01"),
        ("dd.MM.yyyy HH:mm z", "01.03.2024 10:00 GMT+02:00"),
        ("EEE MMM dd HH:mm:ss zzz yyyy", "Fri Mar 01 00:00:00 PST 2024"),
    ],
)
def test_a_date_with_a_zone_is_an_instant(java_format, cell):
    block = arff(["real", f'date "{java_format}"'], f"1,'{cell}'\n", id="b")
    assert block.ids[0].startswith("2024-03-01 08:00:00")


@pytest.mark.parametrize(
    ("types", "rows", "message"),
    [
        (["real", "relational"], "", "'b' has no @end"),
        (["real", "relational\n@attribute x real\n@end b"], "1,'2'", "no table.*as sequences"),
        (["real", ""], "1\n", "a name and a type"),
        (["real", "real"], "{-1 2}\n", "index -1"),
        (["real", "real"], "1,2,{-3}\n", "weight"),
    ],
)
def test_what_cannot_be_read_is_named(types, rows, message):
    with pytest.raises(ValueError, match=message):
        arff(types, rows)
