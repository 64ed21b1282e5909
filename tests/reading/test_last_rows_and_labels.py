"""A total that is alone in a file's last batch, and labels that an ARFF file declares."""

from pathlib import Path

from cdl_lightning import reading
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.reading import Layout
from cdl_lightning.reading.files import open_table
from cdl_lightning.reading.tables import read_table


def test_a_total_alone_in_the_last_batch_is_left_out(monkeypatch):
    Path("sales.csv").write_text("shop,x,y\na,1,7\nb,5,2\nc,3,4\nTotal,9,13\n")
    source = open_table(Path("sales.csv"), Layout())
    whole = source.batches

    def in_two_batches(positions):
        (batch,) = whole(positions)
        return iter([[cells[:3] for cells in batch], [cells[3:] for cells in batch]])

    monkeypatch.setattr(source, "batches", in_two_batches)
    block = read_table(source, Layout())
    assert len(block.rows) == 3
    assert "'Total' at its end was left out" in block.notes[-1]


def test_a_quoted_question_mark_is_a_class_and_a_bare_one_is_no_label():
    header = "@relation r\n@attribute x real\n@attribute mark {'?','!'}\n@data\n"
    Path("marks.arff").write_text(header + "1.5,'?'\n7,'!'\n3,?\n2,'?'\n")
    dataset = Dataset.checked(reading.read("marks.arff", Layout(label="mark")))
    assert dataset.labels(dataset.rows).tolist() == ["?", "!", None, "?"]
