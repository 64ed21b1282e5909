"""The task "patterns" for images: the shapes that repeat in them, and where they occur."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from numpy import ndarray

from cdl_lightning.base.checks import warn
from cdl_lightning.data.dataset import Dataset
from cdl_lightning.dictionary.convolution import Shape
from cdl_lightning.jobs.patterns.decomposition import Decomposition
from cdl_lightning.jobs.patterns.fitting import channel_scales, is_only_noise
from cdl_lightning.jobs.patterns.head import EventSummary, ScaledPatternHead, event_records
from cdl_lightning.jobs.patterns.image_inputs import Images
from cdl_lightning.jobs.patterns.image_pieces import count_lost, join, strips, without_wild_pixels
from cdl_lightning.jobs.patterns.job import (
    DEFAULT_ATOMS,
    PREPROCESSING,
    explained_outcome,
    pattern_data_options,
)
from cdl_lightning.jobs.patterns.learning import learn
from cdl_lightning.jobs.patterns.pieces import find_outsized
from cdl_lightning.jobs.patterns.update import decompose, in_input_units
from cdl_lightning.jobs.recipe import Job, Recipe
from cdl_lightning.model.body import UserInput
from cdl_lightning.training.options import DataOptions
from cdl_lightning.training.plan import Plan
from cdl_lightning.training.state import FitState, Outcome

_WILD_PIXELS = "pixel(s) far outside the range of their neighbours, which count as missing"
_NO_EVENTS = "No events were found. If some should be, check that x has the units of training."


@dataclass(frozen=True, eq=False, kw_only=True)
class ImagePatternHead(ScaledPatternHead):
    """Patterns of images, whose ``atoms`` are (n_atoms, channels, height, width)."""

    input_kind = "images"

    def events(self, x: UserInput) -> ndarray:
        _, norms = in_input_units(self.atoms.numpy(), self.scale.numpy())
        top, left = self.atoms.shape[2:]
        tables = []
        for number, parts in enumerate(self._decompositions(self._read(x))):
            events = parts.events
            numbers = np.full(len(events), number)
            rows, columns = np.unravel_index(events.starts, parts.extent)
            amplitudes = events.amplitudes * norms[events.atom_indices]
            tables.append((numbers, rows - top, columns - left, events.atom_indices, amplitudes))
        if not any(len(table[0]) for table in tables):
            warn([_NO_EVENTS])
        return event_records(tables, names="image,row,column,atom,amplitude")

    def reconstruct(self, x: UserInput) -> ndarray | list[ndarray]:
        images = self._read(x)
        top, left = self.atoms.shape[2:]
        fitted = []
        for image, parts in zip(images.arrays, self._decompositions(images), strict=True):
            height, width, _ = image.shape
            padded = (parts.baseline + parts.patterns).T.reshape(*parts.extent, -1)
            fitted.append(padded[top : top + height, left : left + width] * self.scale.numpy())
        return images.in_given_form(fitted)

    def _summaries(self, x: UserInput) -> list[EventSummary]:
        return [
            EventSummary(len(parts.events), parts.explained_share(), int(parts.has_sample.sum()))
            for parts in self._decompositions(self._read(x))
        ]

    def _read(self, x: UserInput) -> Images:
        return Images.read(x, tuple(self.atoms.shape[2:]), n_channels=len(self.scale))

    def _decompositions(self, images: Images) -> Iterator[Decomposition]:
        """Each image is coded by itself, so its events do not depend on the others."""
        atoms = self.atoms.contiguous().numpy()
        for number, image in enumerate(images.arrays):
            cleaned = without_wild_pixels(image)
            if n_wild := count_lost(image, cleaned):
                warn([f"image {number} has {n_wild:,} {_WILD_PIXELS}."])
            pieces = join([cleaned / self.scale.numpy()], images.atom_shape)
            yield decompose(pieces, atoms, self.threshold, self.typical_amplitude)


class ImagePatternLearning(Job):
    title = "the task 'patterns'"
    accepts = frozenset({"n_atoms"})

    def plan(self, dataset: Dataset, options: DataOptions, recipe: Recipe, progress: bool) -> Plan:
        images = dataset.rows.source
        assert isinstance(images, Images)
        n_atoms = recipe.n_atoms or DEFAULT_ATOMS
        height, width = images.atom_shape
        return Plan(
            data=pattern_data_options(options),
            dictionary=None,
            final_stage=partial(fit_image_head, images=images, n_atoms=n_atoms),
            method=f"{n_atoms:,} atom(s) of {height:,} x {width:,} pixels, at any shift",
            chosen={
                "n_atoms": n_atoms,
                "atom_length": [height, width],
                "preprocessing": PREPROCESSING,
                "training_rows": len(images.arrays),
            },
        )


def fit_image_head(state: FitState, images: Images, n_atoms: int) -> Outcome:
    atom_shape = images.atom_shape
    cleaned = [without_wild_pixels(image) for image in images.arrays]
    pieces = join(strips(cleaned, atom_shape), atom_shape)
    is_outsized = _outsized_pieces(pieces, atom_shape)
    pieces[is_outsized] = np.nan
    scale = channel_scales(Decomposition(pieces, atom_shape))
    dictionary, sample = learn(pieces / scale[:, None, None, None], n_atoms, atom_shape, state.seed)
    state.head = ImagePatternHead(
        atoms=torch.tensor(dictionary.atoms),
        scale=torch.tensor(scale),
        threshold=float(dictionary.threshold),
        typical_amplitude=float(sample.events.typical_amplitude()),
    )

    left_out = []
    if n_wild := sum(map(count_lost, images.arrays, cleaned)):
        left_out.append(f"The images have {n_wild:,} {_WILD_PIXELS}.")
    if is_outsized.any():
        left_out.append("A few spots dwarf all others, so their rows were not learned from.")
    return explained_outcome(state.dataset, sample.explained_share(), left_out)


def _outsized_pieces(pieces: ndarray, atom_shape: Shape) -> ndarray:
    """``find_outsized``, unless the other pieces are only noise, so that these are the patterns."""
    is_outsized = find_outsized(pieces.reshape(*pieces.shape[:2], -1))
    if is_outsized.any():
        others = np.where(is_outsized[..., None, None], np.nan, pieces)
        is_outsized &= not is_only_noise(Decomposition(others, atom_shape))
    return is_outsized
