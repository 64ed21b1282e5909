from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from scipy.io import savemat

from cdl_lightning import reading
from cdl_lightning.data.schema import Schema

X = np.arange(15.0).reshape(5, 3)
Y = np.array([0, 1, 1, 2, 0])


@pytest.mark.parametrize("suffix", ["mat", "npz"])
@pytest.mark.parametrize(
    ("arrays", "layout"),
    [
        ({"fea": X, "gnd": Y[:, None].astype(float)}, reading.Layout()),
        ({"X": X.T, "Y": Y[None]}, reading.Layout()),
        ({"featureMat": X.T, "labelMat": np.eye(3)[Y].T}, reading.Layout()),
        ({"X_test": X[:2], "y_test": Y[:2], "X_train": X, "y_train": Y}, reading.Layout()),
        ({"a": X, "b": 2 * X, "c": Y}, reading.Layout(key="a", label="c")),
    ],
)
def test_named_arrays(suffix, arrays, layout):
    savemat("d.mat", arrays)
    np.savez("d.npz", **arrays)
    data = reading.read(f"d.{suffix}", layout)
    assert data.rows.tolist() == X.tolist()
    assert list(map(repr, data.labels.tolist())) == list("01120")  # They are integers, not floats.


def test_new_rows_are_oriented_by_the_model_s_width():
    np.save("x.npy", X.T)
    (block,) = reading.stream("x.npy", reading.Layout(schema=Schema((3,))))
    assert block.rows.tolist() == X.tolist()


def test_bad_files_are_named_and_nothing_is_unpickled():
    class Trap:
        def __reduce__(self):
            return Path.touch, (Path("unpickled"),)

    objects = np.array([[Trap()] * 2] * 2)
    np.save("objects.npy", objects)
    np.savez("objects.npz", X=objects)
    np.savez("two.npz", a=X, b=X)
    np.savez("short.npz", X=X, y=Y[:4])
    np.save("cut.npy", X)
    Path("cut.npy").write_bytes(Path("cut.npy").read_bytes()[:-8])
    for name in ("text.mat", "text.npz", "t.xlsx", "t.m4a"):
        Path(name).write_text("hello")
    for name, message in {
        "objects.npy": "Python objects",
        "objects.npz": "Python objects",
        "two.npz": "--data.key",
        "short.npz": "labels of shape",
        "cut.npy": "not a whole",
        "text.mat": "cannot be read",
        "text.npz": "cannot be read",
        "t.xlsx": "cannot be read",
        "t.m4a": "not read; save it as CSV",
        "absent.csv": "no such file",
    }.items():
        with pytest.raises((ValueError, OSError), match=f"{name}.*{message}"):
            reading.read(name)
    assert not Path("unpickled").exists()


def test_a_folder_of_images_of_mixed_sizes_and_depths():
    files = {
        "007/a.png": ((6, 9), np.uint8(51)),
        "007/b.PNG": ((12, 18), np.uint8(51)),
        "cat/c.png": ((6, 9), np.uint16(13107)),
        "loose.png": ((6, 9), np.uint8(51)),
    }
    for name, (shape, value) in files.items():
        Path("d", name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(np.full(shape, value)).save(Path("d", name))
    Path("d/cat/._c.png").write_text("left by a Mac")
    data = reading.read("d")
    assert data.schema.image_shape == (6, 9)
    assert data.labels == ["007", "007", "cat", ""]
    assert (data.rows == 51).all()
    Path("d/cat/broken.png").write_text("not an image")
    with pytest.raises(ValueError, match=r"broken\.png cannot be read"):
        reading.read("d")
