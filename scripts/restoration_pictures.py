"""Draws the two pictures of docs/restoration.md from a photograph that ships with scikit-learn."""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from sklearn.datasets import load_sample_image

import cdl_lightning as cdl

# The top left corner of the square that is cut from the photograph.
FIRST_ROW = 40
FIRST_COLUMN = 70
NOISE_SIGMA = 25
OBSERVED_SHARE = 0.3
SPARSITIES = (1, 2, 4, 8, 16, 24)
# Each curve's label, and its ``dictionary`` argument.
DICTIONARIES = {
    "Fourier": "fourier",
    "DCT": "dct",
    "Haar": "haar",
    "PCA": "pca",
    "learned, 256 atoms": None,
}
DOTS_PER_INCH = 110


def before_and_after(photo: np.ndarray) -> Figure:
    """The photograph with noise and with holes, each beside its restoration, with their PSNR."""
    rng = np.random.default_rng(0)
    noisy = photo + NOISE_SIGMA * rng.standard_normal(photo.shape)
    mask = rng.random(photo.shape[:2]) < OBSERVED_SHARE
    holed = photo * mask[..., None]
    panels = {
        f"noise of sigma {NOISE_SIGMA}": noisy,
        "denoised": cdl.denoise(noisy),
        f"{1 - OBSERVED_SHARE:.0%} of pixels hidden": holed,
        "inpainted": cdl.inpaint(holed, mask),
    }

    figure = Figure(figsize=(11, 3.1), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
        psnr = 10 * np.log10(255**2 / np.mean((image - photo) ** 2))
        axes.imshow(image.clip(0, 255) / 255)
        axes.set_title(f"{title}: {psnr:.1f} dB")
        axes.axis("off")
    return figure


def error_against_coefficients(grey: np.ndarray) -> Figure:
    """For each dictionary, the error of ``cdl.compress`` as more coefficients are kept."""
    figure = Figure(figsize=(6.5, 4), layout="constrained")
    axes = figure.subplots()
    for label, dictionary in DICTIONARIES.items():
        errors = []
        for sparsity in SPARSITIES:
            approximation = cdl.compress(grey, sparsity, dictionary=dictionary).image
            errors.append(np.std(approximation - grey))
        axes.plot(SPARSITIES, errors, marker="o", label=label)
    axes.set(xlabel="coefficients kept in each 8x8 block", ylabel="RMS error, of 255", ylim=0)
    axes.legend(frameon=False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("docs/images"))
    parser.add_argument("--side", type=int, default=256, help="of the square that is used")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)

    rows = slice(FIRST_ROW, FIRST_ROW + options.side)
    columns = slice(FIRST_COLUMN, FIRST_COLUMN + options.side)
    photo = load_sample_image("china.jpg")[rows, columns].astype(float)

    figure = before_and_after(photo)
    figure.savefig(options.out / "restoration.jpg", dpi=DOTS_PER_INCH, pil_kwargs={"quality": 90})
    figure = error_against_coefficients(photo.mean(2))
    figure.savefig(options.out / "compression.png", dpi=DOTS_PER_INCH)


if __name__ == "__main__":
    main()
