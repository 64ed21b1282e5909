import bz2
import gzip
import lzma
import re
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from cdl_lightning import reading
from cdl_lightning.data.schema import Column, Schema

CLEAN = "id,größe,weight,kind\n007,1.5,1200,rosé\n008,,3400.25,NA\n009,-2e-3,7,\n"
VALUES = [[1.5, 1200], [np.nan, 3400.25], [-0.002, 7]]
EUROPEAN = CLEAN.replace(",", ";").replace(".", ",")
LAYOUT = reading.Layout(label="kind", id="id")


def read(content, name="t.csv", layout=LAYOUT):
    Path(name).write_bytes(content.encode() if isinstance(content, str) else content)
    return reading.read(name, layout)


VARIANTS = {
    "clean": CLEAN,
    "tabs": CLEAN.replace(",", "\t"),
    "pipes": CLEAN.replace(",", "|"),
    "decimal commas": EUROPEAN,
    "grouped thousands": EUROPEAN.replace("1200", "1.200").replace("3400", "3 400"),
    "quoted decimal commas": re.sub(r"(\d+)\.(\d+)", r'"\1,\2"', CLEAN),
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.encode("utf-16"),
    "windows-1252": EUROPEAN.encode("cp1252"),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "title": "Harvest, 2020\n\n" + CLEAN,
    "padded title": "sep=;\nHarvest;;;\n;;;\n" + EUROPEAN,
    "blank rows": CLEAN.replace("\n", "\n\n,,,\n"),
    "dashes": CLEAN.replace("kind\n", "kind\n,-,-,\n"),
    "spaces": CLEAN.replace(",", " , "),
    "spaces before quotes": re.sub(r",([^,\n]+)", r', "\1"', CLEAN),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "letter case": CLEAN.replace("kind", "KIND"),
    "missing marks": CLEAN.replace(",,", ",N/A,"),
    "row numbers": "".join(f"{i or ''},{line}\n" for i, line in enumerate(CLEAN.splitlines())),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_table_as_people_save_it(variant):
    data = read(VARIANTS[variant])
    np.testing.assert_array_equal(data.rows, VALUES)
    assert data.schema.columns == ("größe", "weight")
    assert data.labels == ["rosé", "NA", ""]
    (block,) = reading.stream(
        "t.csv", reading.Layout(schema=Schema.of_table((Column("Weight"), Column("GRÖSSE"))))
    )
    np.testing.assert_array_equal(block.rows[:, ::-1], VALUES)
    assert block.ids == ["007", "008", "009"]


@pytest.mark.parametrize(("suffix", "codec"), [("gz", gzip), ("bz2", bz2), ("xz", lzma)])
def test_compressed_tables_whole_and_cut_off(suffix, codec):
    packed = codec.compress(CLEAN.encode())
    np.testing.assert_array_equal(read(packed, f"t.csv.{suffix}").rows, VALUES)
    with pytest.raises(ValueError, match=rf"t\.csv\.{suffix} cannot be read"):
        read(packed[:-12], f"t.csv.{suffix}")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_the_encoding_of_a_file_longer_than_its_sample(encoding):
    data = read((CLEAN + "1,2,3,é€\n" * 120_000).encode(encoding))
    assert data.schema.columns[0] == "größe"
    assert data.labels[-1] == "é€"


def test_zip():
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("t.csv", CLEAN)
    np.testing.assert_array_equal(reading.read("t.zip", LAYOUT).rows, VALUES)


def test_parquet_with_a_column_of_embeddings():
    frame = pd.DataFrame(
        {"id": ["007", "008"], "v": [[1.0, 2], [3, 4]], "n": [None, 5], "kind": [1, None]}
    )
    frame.to_parquet("t.parquet")
    data = reading.read("t.parquet", LAYOUT)
    np.testing.assert_array_equal(data.rows, [[1, 2, np.nan], [3, 4, 5]])
    assert data.schema.columns == ("v[0]", "v[1]", "n")
    assert data.labels == ["1", ""]


@pytest.mark.parametrize(
    ("text", "rows"),
    [
        ("1.5,2\n3,4\n", [[1.5, 2], [3, 4]]),
        ("0,1,2\n5,3,4\n", [[5, 3, 4]]),
        ("# a b\n1  2\n 3 4\n", [[1, 2], [3, 4]]),
        ("x\n1\n2.5\n", [[1], [2.5]]),
    ],
)
def test_headers_are_told_from_data(text, rows):
    assert read(text, layout=reading.Layout()).rows.tolist() == rows


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("1200", "heavy"), "line 2, column 'weight': 'heavy' is not a number"),
        (CLEAN.replace(",7,", ",-inf,"), "line 4, column 'weight'.*infinite"),
        (CLEAN.replace("kind", "kinds"), "no column 'kind'.*did you mean 'kinds'"),
        (CLEAN.replace("weight", "größe"), "2 columns named 'größe'"),
        (CLEAN + "010,1", "line 5: 2 cells where the header has 4"),
        (CLEAN.replace("1.5", '"1,5"'), "line 2, column 'größe'.*one mark"),
        (CLEAN.replace("NA", "ROSÉ"), "differ only in letter case"),
        ("id;x;kind\n1;1.234;a\n2;5;b\n", "line 2, column 'x'.*--data.decimal"),
        ("id,x,kind\n" + "1,2.5,a\n" * 5 + ",12.5,\n", "last row is the total"),
        ("id,x,kind\n", "no rows"),
        ("", "no rows"),
        (bytes(range(256)), ""),
    ],
)
def test_bad_tables_are_named(text, message):
    with pytest.raises(ValueError, match=rf"t\.csv.*{message}"):
        read(text)


def test_a_column_of_decimal_commas_is_not_read_as_two():
    with pytest.raises(ValueError, match=r"line 1.*title"):
        read("x\n1,5\n2,5\n3,1\n", layout=reading.Layout())


def test_limits(monkeypatch):
    monkeypatch.setattr("cdl_lightning.reading.layout.MAX_CELLS", 5)
    with pytest.raises(ValueError, match="more than 5 numbers"):
        read(CLEAN)
    assert len(next(reading.stream("t.csv", LAYOUT)).rows) == 3
