"""Workbooks, Parquet, ARFF and text as other programs save them."""

import csv
import datetime as dt
import re
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cdl_lightning.reading import Layout, from_memory, read, stream

X = np.random.default_rng(0).normal(size=(30, 24)).round(4)
TABLE = [["a", "b", "kind"], *([*row[:2], "uv"[i % 2]] for i, row in enumerate(X.tolist()))]


def written(text, name="t.csv"):
    Path(name).write_text(text, encoding="utf-8")
    return name


def saved(rows, name="t.xlsx"):
    if name.endswith("csv"):
        return written("".join(",".join(map(str, row)) + "\n" for row in rows))
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(name)
    return name


def edited(path, change):
    with zipfile.ZipFile(path) as old, zipfile.ZipFile("edited.xlsx", "w") as new:
        for name in old.namelist():
            new.writestr(name, change(name, old.read(name)))
    return "edited.xlsx"


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize("label", [None, "kind"])
@pytest.mark.parametrize(
    "units",
    [[["Deg C", "m/s2", ""]], [["%", "1/s", "-"], ["", "Avg", "Smp"]], [["V", "V", ""]] * 2],
)
def test_rows_of_units_are_passed_over_with_a_note(name, label, units):
    data = read(saved([TABLE[0], *units, *TABLE[1:]], name), Layout(label=label))
    assert data.rows[:, :2].tolist() == X[:, :2].tolist()
    assert data.schema.columns[0] == "a"
    assert len(data.notes) == len(units)
    assert "line 2 was passed over as units" in data.notes[0]
    (new,) = stream(saved([TABLE[0], *units, TABLE[1]], name), Layout(schema=data.schema))
    assert new.rows.tolist() == data.rows[:1].tolist()


@pytest.mark.parametrize(
    "first", [["about 13", "", "u"], ["x", "y", "u"], ["#DIV/0!", "#REF!", ""]]
)
def test_a_bad_first_row_is_not_taken_for_units(first):
    with pytest.raises(ValueError, match="line 2, column 'a'"):
        read(saved([TABLE[0], first, *TABLE[1:]], "t.csv"))


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize(
    "above",
    [
        [["Prepared by", "Ann"], ["Year", 2023], ["Status", "draft"]],
        [["Sales"], ["These are", "the figures", "for March"], []],
        [["TOA5", "station", 1234]],
    ],
)
def test_the_header_is_found_below_prose(name, above):
    data = read(saved(above + TABLE, name))
    assert data.schema.columns == ("a", "b", "kind")
    assert len(data.rows) == 30


def test_a_doubtful_header_is_said_to_be():
    data = read(saved([["Some", None, "words"], *TABLE[1:]]))
    assert "line 1 was taken as the header" in data.notes[0]


def test_merged_cells_are_filled_down():
    index = pd.MultiIndex.from_product([["north", "south"], range(15)], names=["site", "n"])
    pd.DataFrame({"x": X[:, 0]}, index).to_excel("t.xlsx")
    assert read("t.xlsx", Layout(label="site")).labels == ["north"] * 15 + ["south"] * 15


def test_the_header_above_an_unnamed_index_of_two_levels():
    index = pd.MultiIndex.from_product([["north", "south"], list("uvw")])
    pd.DataFrame({"x": X[:6, 0], "z": X[:6, 1]}, index).to_excel("t.xlsx")
    assert read("t.xlsx").rows[:, -2:].tolist() == X[:6, :2].tolist()


def test_formulas_without_saved_values_are_noted():
    rows = [[a, b if i < 2 else f"=A{i + 2}*2", c] for i, (a, b, c) in enumerate(TABLE[1:])]
    assert "28 formulas with no saved value (B4" in read(saved([TABLE[0], *rows])).notes[0]
    for value, n_notes in ((b"<v>0</v>", 1), (b"<v>3</v>", 0)):
        path = edited("t.xlsx", lambda _, xml, v=value: re.sub(rb"<v ?/>|<v></v>", v, xml))
        assert len(read(path).notes) == n_notes


def test_odd_and_damaged_workbooks():
    path = saved(TABLE)
    strict = b"http://purl.oclc.org/ooxml/spreadsheetml/main"
    for old, new in (
        (b"<fill>", b"<fill/><fill>"),
        (b"http://schemas.openxmlformats.org/spreadsheetml/2006/main", strict),
    ):
        assert len(read(edited(path, lambda _, xml, o=old, n=new: xml.replace(o, n))).rows) == 30
    with pytest.raises(ValueError, match=r"edited\.xlsx cannot be read.*Xml"):
        read(edited(path, lambda name, xml: xml[:1500] if "sheet1" in name else xml))
    with pytest.raises(ValueError, match=r"t\.xlsx cannot be read.*workbook"):
        read(written("a,b\n1,2\n", "t.xlsx"))


def test_parquet_partitioned_by_polars():
    frame = pl.DataFrame({"k": ["007", "7", "a b/c", None], "n": [1, 2, 1, 1], "x": X[:4, 0]})
    frame.write_parquet("d", partition_by=["k", "n"])
    assert sorted(read("d", Layout(label="k")).labels) == ["", "007", "7", "a b/c"]


def test_partition_keys_stay_text_and_later_files_may_add_columns():
    for key, columns in {"007": {"x": [1]}, "7": {"x": [2.5], "z": [3.5], "c": ["u"]}}.items():
        Path(f"d/k={key}").mkdir(parents=True)
        pq.write_table(pa.table(columns), f"d/k={key}/0.parquet")
    data = read("d", Layout(label="k"))
    assert data.labels == ["007", "7"]
    new = np.concatenate([block.rows for block in stream("d", Layout(schema=data.schema))])
    for rows in (data.rows, new):
        np.testing.assert_array_equal(rows, [[1, np.nan, np.nan], [2.5, 3.5, 0]])


def test_a_named_range_index_gives_the_ids():
    pd.DataFrame({"x": X[:3, 0]}, pd.RangeIndex(5, 11, 2, name="key")).to_parquet("t.parquet")
    data = read("t.parquet")
    assert (data.ids, data.schema.id_column, data.schema.columns) == (list("579"), "key", ("x",))


def test_spark_s_end_of_time():
    table = pa.table({"until": [dt.datetime(9999, 12, 31), dt.datetime(2020, 1, 1)]})
    pq.write_table(table, "t.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    assert read("t.parquet").rows[0, :3].tolist() == [9999, 12, 31]


def test_tensors_string_views_and_offsets():
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(X.reshape(30, 4, 6))
    pq.write_table(pa.table({"v": tensors}), "t.parquet")
    assert read("t.parquet").rows.tolist() == X.tolist()
    when = pa.array([0, 3600], pa.timestamp("s", "+02:00"))
    views = {
        name: pa.array(cells, pa.string_view()) for name, cells in {"c": "uv", "n": "12"}.items()
    }
    data = from_memory(pa.table({"v": tensors[:2], "when": when} | views))
    assert data.rows[:, 23:].tolist() == [[X[0, 23], 2, 0, 1], [X[1, 23], 3, 1, 2]]


def test_arff_as_the_format_says():
    text = (
        "@RELATION r\n@ATTRIBUTE\tn\tINTEGER % a comment\n"
        "@attribute d date \"yy-MM-dd'T'HH\"\n"
        "@attribute 'it\\'s' {'a, b', New York} % {another}\n@attribute y{p,q}\n@DATA\n"
        "0.9\t24-03-15T07\t'a, b'\tq % a comment\n% a comment\n\n"
        "?, '23-04-16T08', New York, p\n{1 23-04-16T08, 3 q}\n"
    )
    data = read(written(text, "t.arff"), Layout(label="y"))
    later = [2023, 4, 16, 6, 8]
    expected = [[0.9, 2024, 3, 15, 4, 7, 0], [np.nan, *later, 1], [0, *later, 0]]
    np.testing.assert_array_equal(data.rows, expected)
    assert data.labels == list("qpq")
    assert data.schema.table[2].name == "it's"
    for bad, cause in (("1,2\n", "2 values for 4"), ("x,?,?,p\n", "'x'")):
        with pytest.raises(ValueError, match=f"line 12.*{cause}"):
            read(written(text + bad, "t.arff"))
    with pytest.raises(ValueError, match=r"relational attribute.*no @end"):
        read(written(text.replace("INTEGER", "relational"), "t.arff"))


@pytest.mark.parametrize("width", [6, 24, 384])
@pytest.mark.parametrize("others", [{}, {"id": range(30), "kind": ["u", "v"] * 15}])
@pytest.mark.parametrize("cell", [np.array, list, np.ndarray.tolist])
def test_vectors_in_the_cells_of_a_csv(width, others, cell):
    x = np.random.default_rng(0).normal(size=(30, width))
    pd.DataFrame({"v": list(map(cell, x))} | others).to_csv("t.csv", index=False)
    np.testing.assert_allclose(read("t.csv").rows[:, :width], x, atol=1e-7)


def test_a_vector_that_numpy_cut_short_is_named():
    pd.DataFrame({"v": [np.arange(2000.0)] * 3, "x": 1}).to_csv("t.csv", index=False)
    with pytest.raises(ValueError, match="NumPy cut this vector short"):
        read("t.csv")


def test_a_long_cell_beside_one_of_several_lines():
    limit = csv.field_size_limit()
    cells = ["word " * 30_000, "two\nlines", *["a"] * 28]
    pd.DataFrame({"x": X[:, 0], "y": cells}).to_csv("t.csv", index=False)
    assert read("t.csv", Layout(label="y")).labels == [cell.strip() for cell in cells]
    assert csv.field_size_limit() == limit


@pytest.mark.parametrize(("after", "between"), ["\t\t", "\t ", "  "])
def test_word_vectors_with_tabs_and_a_year_among_the_tokens(after, between):
    tokens = ["the", "2008", '"', *(f"w{i}" for i in range(27))]
    lines = (t + after + between.join(map(str, x)) for t, x in zip(tokens, X, strict=True))
    data = read(written("\n".join(lines), "t.txt"))
    assert data.ids == tokens
    assert data.rows.tolist() == X.tolist()


def test_a_tsv_whose_header_has_years_is_no_file_of_word_vectors():
    data = read(written("land\t2019\t2020\nChad\t1.5\t2\nPeru\t3\t4\n"), Layout(label="land"))
    assert data.schema.columns == ("2019", "2020")


def test_fvecs_is_read_and_ts_is_named():
    x = X.astype("<f4")
    np.c_[np.full(30, 24, "<i4").view("<f4"), x].tofile("t.fvecs")
    assert read("t.fvecs").rows.tolist() == x.tolist()
    Path("t.fvecs").write_bytes(Path("t.fvecs").read_bytes()[:-3])
    with pytest.raises(ValueError, match=r"t\.fvecs cannot be read"):
        read("t.fvecs")
    with pytest.raises(ValueError, match=r"\.ts files"):
        read(written("@problemName p\n@data\n1,2:a\n", "t.ts"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_few_symbols_do_not_pass_for_another_alphabet(encoding):
    Path("t.csv").write_bytes(("T (°C),price\n" + "2.5,£1\n" * 40).encode(encoding))
    assert read("t.csv").schema.columns == ("T (°C)", "price")
    with pytest.raises(ValueError, match="name its encoding"):
        read("t.csv", Layout(encoding="no such"))
