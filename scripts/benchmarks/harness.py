"""Arguments, timing and tables for the benchmarks. Import it before NumPy or any peer."""

from __future__ import annotations

import argparse
import os
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

_CPU = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
_HAS_AVX512 = "avx512f" in _CPU and "--avx2" not in sys.argv
if _HAS_AVX512:  # The OpenBLAS inside SPAMS takes new CPUs for old ones, at half the speed.
    os.environ["OPENBLAS_CORETYPE"] = "SkylakeX"
if "--avx2" in sys.argv:
    os.environ |= {
        "OPENBLAS_CORETYPE": "Haswell",
        "NUMBA_CPU_NAME": "haswell",
        "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+bmi,+bmi2",
        "ATEN_CPU_CAPABILITY": "avx2",
        "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    }
warnings.filterwarnings("ignore", module=r"sklearn\.|dictlearn\.")

CLASSIFICATION_SETS = ("yaleb", "usps", "isolet", "coil20", "mnist5k", "digits")
EMBEDDING_SETS = ("banking77", "cifar10")
# Features, atoms, sparsity, signals.
OMP_SHAPES = [
    (64, 256, 8, 50000),
    (504, 1520, 5, 2400),
    (504, 1520, 40, 1200),
    (256, 1024, 32, 5000),
    (768, 4096, 16, 4000),
    (33, 100, 3, 100000),
    (144, 577, 12, 10000),
    (2000, 700, 20, 1500),
    (100, 3000, 50, 1500),
]


def options(description: str | None, data: bool = True, **extra: Any) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=description)
    if data:
        parser.add_argument("--data", type=Path, required=True, help="see docs/benchmarks.md")
    parser.add_argument("--avx2", action="store_true", help="hold every library to AVX2")
    for name, default in extra.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parsed = parser.parse_args()
    names = [
        line.split(":")[1].strip() for line in _CPU.splitlines() if line.startswith("model name")
    ]
    vectors = "AVX-512" if _HAS_AVX512 else "AVX2" if "avx2" in _CPU else platform.machine()
    print(f"{names[0] if names else platform.processor()}, {os.cpu_count()} cores, {vectors}\n")
    return parsed


def classification_set(data: Path, name: str) -> tuple[Any, ...]:
    import numpy as np

    folder = "embeddings" if name in EMBEDDING_SETS else "classification"
    with np.load(data / folder / f"{name}.npz") as file:
        return tuple(file[key] for key in ("X_train", "y_train", "X_test", "y_test"))


def anomaly_sets(data: Path) -> Iterable[tuple[Any, ...]]:
    """Name, training rows, their labels, test rows, their labels."""
    import numpy as np
    from sklearn.model_selection import train_test_split

    for path in sorted((data / "anomaly").glob("*.npz")):
        x, y = np.load(path)["X"], np.load(path)["y"]
        train, test, y_train, y_test = train_test_split(
            x, y, test_size=0.3, stratify=y, random_state=0
        )
        yield path.stem, train, y_train, test, y_test


def grey_images(data: Path) -> dict[str, Any]:
    import numpy as np
    from PIL import Image

    paths = sorted((data / "images").glob("*.png"))
    return {path.stem: np.asarray(Image.open(path).convert("L"), float) for path in paths}


def patches(images: dict[str, Any]) -> tuple[Any, Any]:
    """Mean-free 8 x 8 patches: 10,000 of each image to learn from, and 2,000 to test on."""
    import numpy as np

    rng = np.random.default_rng(0)
    parts = []
    for image in images.values():
        every = np.lib.stride_tricks.sliding_window_view(image / 255, (8, 8)).reshape(-1, 64)
        drawn = every[rng.choice(len(every), 12_000, replace=False)].astype(np.float32)
        parts.append(drawn - drawn.mean(1, keepdims=True))
    return np.concatenate([p[:10_000] for p in parts]), np.concatenate([p[10_000:] for p in parts])


def gaussian_problem(m: int, n: int, n_signals: int) -> tuple[Any, Any]:
    """Signals and unit atoms."""
    import torch

    generator = torch.Generator().manual_seed(0)
    atoms = torch.nn.functional.normalize(torch.randn(n, m, generator=generator))
    return torch.randn(n_signals, m, generator=generator), atoms


def timed(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    began = time.perf_counter()
    return function(*args, **kwargs), time.perf_counter() - began


def best_of(
    repeats: int, function: Callable[..., Any], *args: Any, **kwargs: Any
) -> tuple[Any, float]:
    """The result and the shortest time, after a pause in which other thread pools fall asleep."""
    time.sleep(0.2)
    runs = [timed(function, *args, **kwargs) for _ in range(repeats)]
    return runs[0][0], min(seconds for _, seconds in runs)


class Table:
    """Prints Markdown as the rows come."""

    def __init__(self, *header: str, digits: int = 1) -> None:
        self.digits, self.rows = digits, list[Sequence[Any]]()
        print(f"\n| {' | '.join(header)} |\n|{'---|' * len(header)}")

    def add(self, *cells: Any) -> None:
        self.rows.append(cells)
        text = [f"{c:.{self.digits}f}" if isinstance(c, float) else str(c) for c in cells]
        print(f"| {' | '.join(text)} |", flush=True)

    def add_mean(self) -> None:
        columns = list(zip(*self.rows, strict=True))[1:]
        self.add("**mean**", *(sum(c) / len(c) if isinstance(c[0], float) else "" for c in columns))


def spread(values: Sequence[float], n_seeds: int) -> str:
    """Mean ± standard deviation over the seeds, of each seed's mean over its run of values."""
    size = len(values) // n_seeds
    means = [statistics.fmean(values[i : i + size]) for i in range(0, len(values), size)]
    return f"{statistics.fmean(means):.1f} ± {statistics.pstdev(means):.1f}"
