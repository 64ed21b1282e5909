"""What the benchmarks share: options, data sets, fitting, timing and printed tables.

Import it before NumPy or any peer, so that the settings of ``machine`` take effect. Heavy packages
are imported where they are used, so that they add nothing to a script that measures its memory.
docs/benchmarks.md describes the data sets and the protocols.
"""

from __future__ import annotations

import argparse
import logging
import statistics
import time
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Generic, NamedTuple, ParamSpec, TypeVar

import machine

# isort: split
import numpy as np

import cdl_lightning as cdl

if TYPE_CHECKING:
    from lightning.pytorch import Trainer
    from numpy.typing import ArrayLike
    from pandas import DataFrame
    from torch import Tensor

warnings.filterwarnings("ignore", module=r"sklearn\.|dictlearn\.")

Result = TypeVar("Result")
Arguments = ParamSpec("Arguments")

CLASSIFICATION_SETS = ("yaleb", "usps", "isolet", "coil20", "mnist5k", "digits")
EMBEDDING_SETS = ("banking77", "cifar10")
# In the benchmarks with few labels, this many rows of each class keep their label.
LABELS_PER_CLASS = 5
UNLABELLED = -1
# In these modes of SPAMS, ``lambda1`` is the weight of the l1 penalty, or the sparsity.
SPAMS_L1_MODE = 2
SPAMS_L0_MODE = 3

_TABLE_TRAINING_SHARE = 0.7
_ANOMALY_TEST_SHARE = 0.3
_PATCH_SIDE = 8
_TRAINING_PATCHES_PER_IMAGE = 10_000
_TEST_PATCHES_PER_IMAGE = 2_000
# This pause lets the thread pools of other libraries fall asleep before a timing.
_PAUSE_SECONDS = 0.2


def options(description: str | None, data: bool = True, **defaults: object) -> argparse.Namespace:
    """Parse the command line, and print a line that describes the machine.

    Args:
        description: The text of ``--help``.
        data: Whether the script needs ``--data``, the folder of the data sets.
        defaults: Further options. Each has the type of its default.
    """
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parsed = parser.parse_args()

    print(f"{machine.description()}\n")
    return parsed


# Data sets


class Split(NamedTuple):
    """Training and test samples, with their labels."""

    x_train: np.ndarray
    y_train: np.ndarray
    x_test: np.ndarray
    y_test: np.ndarray

    @property
    def n_classes(self) -> int:
        return len(np.unique(self.y_train))

    def map_samples(self, transform: Callable[[np.ndarray], np.ndarray]) -> Split:
        """The split with ``transform`` applied to the training and then to the test samples."""
        return self._replace(x_train=transform(self.x_train), x_test=transform(self.x_test))

    def as_float32(self) -> Split:
        return self.map_samples(lambda x: x.astype(np.float32))


class UnlabelledSplit(NamedTuple):
    x_train: np.ndarray
    x_test: np.ndarray


class LabelledRows(NamedTuple):
    x: np.ndarray
    y: np.ndarray

    def shuffled(self) -> LabelledRows:
        """The rows in a random order, which is the same on every call."""
        order = np.random.default_rng(0).permutation(len(self.x))
        return LabelledRows(self.x[order], self.y[order])


class LabelledTable(NamedTuple):
    """A frame of numbers and categories, and the label of each of its rows."""

    frame: DataFrame
    y: np.ndarray

    @property
    def n_training_rows(self) -> int:
        """The first rows are for training, and the others for testing."""
        return int(_TABLE_TRAINING_SHARE * len(self.frame))


def load_split(path: Path) -> Split:
    with np.load(path) as file:
        return Split(file["X_train"], file["y_train"], file["X_test"], file["y_test"])


def classification_set(data_folder: Path, name: str) -> Split:
    """One of ``CLASSIFICATION_SETS`` or ``EMBEDDING_SETS``."""
    kind = "embeddings" if name in EMBEDDING_SETS else "classification"
    return load_split(data_folder / kind / f"{name}.npz")


def faces(data_folder: Path) -> LabelledRows:
    """Extended Yale B as flat images of 32 x 32 pixels, shuffled."""
    from scipy.io import loadmat

    file = loadmat(data_folder / "files" / "yaleb_32x32.mat")
    return LabelledRows(file["fea"], file["gnd"].ravel()).shuffled()


def anomaly_sets(data_folder: Path) -> dict[str, Split]:
    """A stratified split of each set, by name. The label 1 marks an anomaly, and 0 a normal row."""
    from sklearn.model_selection import train_test_split

    splits = {}
    for path in sorted((data_folder / "anomaly").glob("*.npz")):
        with np.load(path) as file:
            x = file["X"]
            y = file["y"]
        x_train, x_test, y_train, y_test = train_test_split(
            x, y, test_size=_ANOMALY_TEST_SHARE, stratify=y, random_state=0
        )
        splits[path.stem] = Split(x_train, y_train, x_test, y_test)
    return splits


def labelled_tables(data_folder: Path) -> dict[str, LabelledTable]:
    """The UCI tables, by name."""
    import pandas as pd

    tables = {}
    for path in sorted((data_folder / "tables").glob("*.csv.gz")):
        frame = pd.read_csv(path)
        y = frame.pop("label").to_numpy()
        tables[path.name.removesuffix(".csv.gz")] = LabelledTable(frame, y)
    return tables


def grey_images(data_folder: Path) -> dict[str, np.ndarray]:
    """The test images by name, as floats from 0 to 255."""
    from PIL import Image

    paths = sorted((data_folder / "images").glob("*.png"))
    return {path.stem: np.asarray(Image.open(path).convert("L"), float) for path in paths}


def image_patches(data_folder: Path) -> UnlabelledSplit:
    """Flat, mean-free patches, drawn at random from each grey image scaled to [0, 1]."""
    rng = np.random.default_rng(0)
    n_drawn = _TRAINING_PATCHES_PER_IMAGE + _TEST_PATCHES_PER_IMAGE
    training_parts = []
    test_parts = []
    for image in grey_images(data_folder).values():
        windows = np.lib.stride_tricks.sliding_window_view(image / 255, (_PATCH_SIDE, _PATCH_SIDE))
        all_patches = windows.reshape(-1, _PATCH_SIDE**2)
        drawn = rng.choice(len(all_patches), n_drawn, replace=False)
        patches = all_patches[drawn].astype(np.float32)
        patches = patches - patches.mean(axis=1, keepdims=True)
        training_parts.append(patches[:_TRAINING_PATCHES_PER_IMAGE])
        test_parts.append(patches[_TRAINING_PATCHES_PER_IMAGE:])
    return UnlabelledSplit(np.concatenate(training_parts), np.concatenate(test_parts))


def draw_labelled_rows(y: np.ndarray, seed: int) -> np.ndarray:
    """The indices of ``LABELS_PER_CLASS`` random rows of each class, class by class."""
    rng = np.random.default_rng(seed)
    indices = []
    for label in np.unique(y):
        class_rows = np.flatnonzero(y == label)
        indices.append(rng.permutation(class_rows)[:LABELS_PER_CLASS])
    return np.concatenate(indices)


# Synthetic coding problems


class OmpShape(NamedTuple):
    n_features: int
    n_atoms: int
    sparsity: int
    n_signals: int

    def __str__(self) -> str:
        return str(tuple(self))


OMP_SHAPES = [
    OmpShape(64, 256, 8, 50000),
    OmpShape(504, 1520, 5, 2400),
    OmpShape(504, 1520, 40, 1200),
    OmpShape(256, 1024, 32, 5000),
    OmpShape(768, 4096, 16, 4000),
    OmpShape(33, 100, 3, 100000),
    OmpShape(144, 577, 12, 10000),
    OmpShape(2000, 700, 20, 1500),
    OmpShape(100, 3000, 50, 1500),
]


class CodingProblem(NamedTuple):
    """Signals of shape (signals, features), and unit atoms of shape (atoms, features)."""

    x: Tensor
    atoms: Tensor


def gaussian_problem(n_features: int, n_atoms: int, n_signals: int) -> CodingProblem:
    """Gaussian signals and Gaussian unit atoms in float32, which are the same on every call."""
    import torch

    generator = torch.Generator().manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(n_atoms, n_features, generator=generator))
    x = torch.randn(n_signals, n_features, generator=generator)
    return CodingProblem(x, atoms)


# Fitting and scoring


def fit_recipe(
    recipe: cdl.Recipe, x: object, y: object = None, **data_options: object
) -> cdl.Model:
    """Fit a model without a Trainer. All but ``recipe`` are arguments of ``VectorDataModule``."""
    data = cdl.VectorDataModule(x, y, **data_options)
    return recipe.fit_quietly(data.dataset, data.options)


def bare_trainer(accelerator: str = "cpu", **settings: object) -> Trainer:
    """A Trainer with no logger, checkpoints, progress bar or model summary."""
    from lightning.pytorch import Trainer

    return Trainer(
        accelerator=accelerator,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **settings,
    )


def silence_lightning() -> None:
    """Hide Lightning's tips and notices. Call it after importing Lightning, which sets levels."""
    warnings.filterwarnings("ignore", module=r"lightning\.")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)


def percent(share: ArrayLike) -> float:
    """A share as a percentage. Of several shares, or of booleans, it takes the mean."""
    return 100 * float(np.mean(share))


def accuracy_on_test(model: cdl.Model, split: Split) -> float:
    """The percentage of the test samples that a fitted model labels correctly."""
    return percent(model.predict(split.x_test) == split.y_test)


def roc_auc(is_anomaly: np.ndarray, scores: np.ndarray) -> float:
    """The area under the ROC curve in percent, for scores that are higher for anomalies."""
    from sklearn.metrics import roc_auc_score

    return percent(roc_auc_score(is_anomaly, scores))


def psnr(estimate: np.ndarray, truth: np.ndarray) -> float:
    """The peak signal-to-noise ratio in dB, for images with levels from 0 to 255."""
    squared_error = np.mean((estimate.astype(float) - truth) ** 2)
    return float(10 * np.log10(255**2 / squared_error))


def fifth_neighbour_distances(x_train: np.ndarray, x_test: np.ndarray | None = None) -> np.ndarray:
    """Each test row's distance to its fifth nearest training row.

    Without test rows, each training row is compared with the other training rows.
    """
    from sklearn.neighbors import NearestNeighbors

    distances, _ = NearestNeighbors(n_neighbors=5).fit(x_train).kneighbors(x_test)
    return distances[:, -1]


# Timing


class Timed(NamedTuple, Generic[Result]):
    result: Result
    seconds: float


def timed(
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Timed[Result]:
    """Call the function once, and measure the wall-clock time."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return Timed(result, time.perf_counter() - start_time)


def best_of(
    repeats: int,
    function: Callable[Arguments, Result],
    *args: Arguments.args,
    **kwargs: Arguments.kwargs,
) -> Timed[Result]:
    """Call the function ``repeats`` times, and return its first result and its shortest time."""
    time.sleep(_PAUSE_SECONDS)
    runs = [timed(function, *args, **kwargs) for _ in range(repeats)]
    return Timed(runs[0].result, min(run.seconds for run in runs))


# Printing


class Table:
    """A Markdown table that prints each row as it is added. Floats get ``digits`` decimals."""

    def __init__(self, *header: str, digits: int = 1) -> None:
        self._digits = digits
        self._rows: list[Sequence[object]] = []
        print(f"\n| {' | '.join(header)} |")
        print("|" + "---|" * len(header))

    def add(self, *cells: object) -> None:
        self._rows.append(cells)
        print(f"| {' | '.join(map(self._format, cells))} |", flush=True)

    def add_mean(self) -> None:
        """Add a row with the mean of each column of floats. The first column holds names."""
        columns = list(zip(*self._rows, strict=True))
        means: list[object] = []
        for column in columns[1:]:
            if isinstance(column[0], float):
                means.append(sum(column) / len(column))
            else:
                means.append("")
        self.add("**mean**", *means)

    def _format(self, cell: object) -> str:
        if isinstance(cell, float):
            return f"{cell:.{self._digits}f}"
        return str(cell)


def spread(seed_scores: Sequence[float]) -> str:
    """The text "mean ± standard deviation" for one score from each seed."""
    return f"{statistics.fmean(seed_scores):.1f} ± {statistics.pstdev(seed_scores):.1f}"
