"""Contrastive dictionary learning on PyTorch Lightning.

Names are imported on first use, so that ``cdl --help`` and ``cdl predict`` start quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.3.0.dev0"

_SUBMODULES = {"bases": "dictionary.bases", "metrics": "dictionary.metrics", "report": "report"}
_EXPORTS = {
    "training.augmentations": "Blur Compose Cutout Noise Rotation",
    "coders": "OMP BasisPursuit Coder ConvergenceWarning Lasso MatchingPursuit",
    "base.codes": "Codes",
    "jobs.classification.estimator": "DictionaryClassifier",
    "jobs.detection.estimator": "DictionaryDetector",
    "jobs.features.estimator": "DictionaryLearner",
    "jobs.recordings.estimator": "SeriesDetector",
    "restoration.compression": "compress",
    "restoration.denoising": "denoise",
    "restoration.inpainting": "inpaint",
    "dictionary.metrics": "coherence guaranteed_sparsity welch_bound",
    "dictionary.layer": "DictionaryLayer",
    "training.losses": "nt_xent",
    "model.model": "Model",
    "data.preprocessing": "Preprocessing",
    "loading": "load",
    "model.storage": "save",
    "search.index": "SparseIndex",
    "training.callbacks.dictionary_monitor": "DictionaryMonitor",
    "training.callbacks.atom_assignment": "AtomAssignment",
    "training.callbacks.ksvd_refinement": "KSVDRefinement",
    "training.callbacks.runner": "Stage",
    "jobs.classification.residual_contrast": "ResidualContrast",
    "training.datamodule": "VectorDataModule",
    "training.simcdl": "SimCDL",
    "training.negatives": "MemoryBank MomentumQueue",
    "jobs.recipe": "Recipe",
    "dictionary.penalties": "IDB IDL ITDB",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{_SUBMODULES[name]}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


if TYPE_CHECKING:  # The same names, for editors and type checkers.
    from cdl_lightning import report
    from cdl_lightning.base.codes import Codes
    from cdl_lightning.coders import (
        OMP,
        BasisPursuit,
        Coder,
        ConvergenceWarning,
        Lasso,
        MatchingPursuit,
    )
    from cdl_lightning.data.preprocessing import Preprocessing
    from cdl_lightning.dictionary import bases, metrics
    from cdl_lightning.dictionary.layer import DictionaryLayer
    from cdl_lightning.dictionary.metrics import coherence, guaranteed_sparsity, welch_bound
    from cdl_lightning.dictionary.penalties import IDB, IDL, ITDB
    from cdl_lightning.jobs.classification.estimator import DictionaryClassifier
    from cdl_lightning.jobs.classification.residual_contrast import ResidualContrast
    from cdl_lightning.jobs.detection.estimator import DictionaryDetector
    from cdl_lightning.jobs.features.estimator import DictionaryLearner
    from cdl_lightning.jobs.recipe import Recipe
    from cdl_lightning.jobs.recordings.estimator import SeriesDetector
    from cdl_lightning.loading import load
    from cdl_lightning.model.model import Model
    from cdl_lightning.model.storage import save
    from cdl_lightning.restoration.compression import compress
    from cdl_lightning.restoration.denoising import denoise
    from cdl_lightning.restoration.inpainting import inpaint
    from cdl_lightning.search.index import SparseIndex
    from cdl_lightning.training.augmentations import Blur, Compose, Cutout, Noise, Rotation
    from cdl_lightning.training.callbacks.atom_assignment import AtomAssignment
    from cdl_lightning.training.callbacks.dictionary_monitor import DictionaryMonitor
    from cdl_lightning.training.callbacks.ksvd_refinement import KSVDRefinement
    from cdl_lightning.training.callbacks.runner import Stage
    from cdl_lightning.training.datamodule import VectorDataModule
    from cdl_lightning.training.losses import nt_xent
    from cdl_lightning.training.negatives import MemoryBank, MomentumQueue
    from cdl_lightning.training.simcdl import SimCDL
