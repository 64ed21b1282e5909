"""What replacing a file keeps, and how writing fails."""

import errno
import math
import os
import stat
from pathlib import Path

import numpy as np
import pytest
from pyarrow.parquet import read_table

import cdl_lightning as cdl
from cdl_lightning.base.files import atomic, one_writer
from cdl_lightning.cli import tables

resource = pytest.importorskip("resource", reason="modes, links and limits are those of POSIX")


def mode(path):
    return stat.S_IMODE(os.stat(path).st_mode)


def write_text(path):
    with atomic(path) as draft:
        draft.write_text("new")


def write_model(path):
    cdl.save(cdl.SimCDL(cdl.DictionaryLayer(4, 6)).model, path)


@pytest.mark.parametrize("write", [write_text, write_model])
@pytest.mark.parametrize("wanted", [0o600, 0o664, 0o444])
def test_a_replaced_file_keeps_its_mode_and_its_links(write, wanted):
    Path("store").mkdir()
    target = Path("store/target")
    target.write_text("old")
    write("fresh")
    assert mode("fresh") == mode(target)
    target.chmod(wanted)
    Path("link").symlink_to(target)
    write("link")
    assert Path("link").is_symlink() and target.read_bytes() != b"old"
    assert mode(target) == wanted and os.listdir("store") == ["target"]


def test_a_draft_is_private_and_has_the_suffix_that_was_asked_for():
    Path("target").touch(0o600)
    Path("link.png").symlink_to("target")
    with atomic("link.png") as draft:
        draft.write_text("secret")
        assert mode(draft) == 0o600 and draft.suffix == ".png"


def test_a_pipe_is_not_replaced():
    os.mkfifo("pipe")
    with pytest.raises(ValueError, match="pipe; name a file"):
        write_text("pipe")


def test_a_file_and_its_link_share_one_lock():
    Path("link").symlink_to("target")
    with one_writer(Path("target")), pytest.raises(ValueError, match="another command"):
        one_writer(Path("link")).__enter__()


@pytest.mark.filterwarnings("ignore:flock")
@pytest.mark.parametrize("number", [errno.ENOLCK, errno.ENOTSUP, errno.ENOSYS])
def test_without_locks_there_is_still_one_writer(monkeypatch, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", flock)
    for _ in range(2):
        with one_writer(Path("out")), pytest.raises(ValueError, match="another command"):
            one_writer(Path("out")).__enter__()
    assert not os.listdir()


@pytest.mark.parametrize(
    ("out", "arguments"),
    [
        ("index", ["index", "x.npy", "--add"]),
        ("matches.csv", ["search", "index", "x.npy"]),
    ],
)
def test_a_full_disk_gives_one_line_that_names_the_file(command, out, arguments):
    np.save("x.npy", np.random.default_rng(0).standard_normal((200, 8)))
    command("index", "x.npy", "--out=index")
    command("search", "index", "x.npy")
    before = {path: path.read_bytes() for path in Path().iterdir()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(SystemExit, match=f"cdl: error: .*{out}"):
            command(*arguments, "--out", out)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_parquet_column_may_begin_empty(monkeypatch, tmp_path):
    monkeypatch.setattr(tables, "_PARQUET_BATCH_CELLS", 2)
    tables.write_answers(tmp_path / "a.parquet", [("x",), *[(math.nan,)] * 3, (1.5,)])
    assert read_table(tmp_path / "a.parquet")["x"].to_pylist() == [None, None, None, 1.5]
