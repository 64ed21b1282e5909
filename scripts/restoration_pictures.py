"""Draws the two pictures of docs/restoration.md from a photograph that ships with scikit-learn."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl


def before_and_after(photo: np.ndarray) -> Figure:
    rng = np.random.default_rng(0)
    noisy, seen = photo + 25 * rng.standard_normal(photo.shape), rng.random(photo.shape[:2]) < 0.3
    holed = photo * seen[..., None]
    panels = {
        "noise of sigma 25": noisy,
        "denoised": cdl.denoise(noisy),
        "70% of pixels hidden": holed,
        "inpainted": cdl.inpaint(holed, seen),
    }
    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, 4), panels.items(), strict=True):
        psnr = 10 * np.log10(255**2 / np.mean((image - photo) ** 2))
        axes.imshow(image.clip(0, 255) / 255)
        axes.set_title(f"{title}: {psnr:.1f} dB")
        axes.axis("off")
    return figure


def error_against_coefficients(grey: np.ndarray) -> Figure:
    figure, counts = Figure(figsize=(6.5, 4), layout="constrained"), (1, 2, 4, 8, 16, 24)
    axes = figure.subplots()
    names = {
        "Fourier": "fourier",
        "DCT": "dct",
        "Haar": "haar",
        "PCA": "pca",
        "learned, 256 atoms": None,
    }
    for label, dictionary in names.items():
        errors = [np.std(cdl.compress(grey, k, dictionary=dictionary).image - grey) for k in counts]
        axes.plot(counts, errors, marker="o", label=label)
    axes.set(xlabel="coefficients kept in each 8x8 block", ylabel="RMS error, of 255", ylim=0)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    parser.add_argument("--side", type=int, default=256, help="of the square that is used")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    photo = load_sample_image("china.jpg")[40:, 70:][: options.side, : options.side].astype(float)
    before_and_after(photo).savefig(
        options.out / "restoration.jpg", dpi=110, pil_kwargs={"quality": 90}
    )
    error_against_coefficients(photo.mean(2)).savefig(options.out / "compression.png", dpi=110)


if __name__ == "__main__":
    main()
