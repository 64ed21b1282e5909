"""Contrastive dictionary learning on PyTorch Lightning.

Names are imported on first use, so that ``cdl --help`` and ``cdl predict`` start quickly.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_SUBMODULES = ("bases", "metrics", "report")
_EXPORTS = {
    "augment": "Blur Compose Cutout Noise Rotation",
    "coders": "OMP BasisPursuit Coder ConvergenceWarning Lasso MatchingPursuit",
    "codes": "Codes",
    "estimators.classifier": "DictionaryClassifier",
    "estimators.detector": "DictionaryDetector",
    "estimators.learner": "DictionaryLearner",
    "imaging.compression": "compress",
    "imaging.denoising": "denoise",
    "imaging.inpainting": "inpaint",
    "incoherence": "coherence guaranteed_sparsity welch_bound",
    "layer": "DictionaryLayer",
    "losses": "nt_xent",
    "model": "Model",
    "preprocessing": "Preprocessing",
    "storage": "load save",
    "training.callbacks.assignment": "AtomAssignment",
    "training.callbacks.monitor": "DictionaryMonitor",
    "training.callbacks.refinement": "KSVDRefinement",
    "training.datamodule": "VectorDataModule",
    "training.module": "SimCDL",
    "training.negatives": "MemoryBank MomentumQueue",
    "training.recipe": "Recipe",
    "updates.penalties": "IDB IDL ITDB",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
__all__ = [*_SUBMODULES, *_HOMES]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)


if TYPE_CHECKING:  # The same names, for editors and type checkers.
    from cdl_lightning import bases, metrics, report
    from cdl_lightning.augment import Blur, Compose, Cutout, Noise, Rotation
    from cdl_lightning.coders import (
        OMP,
        BasisPursuit,
        Coder,
        ConvergenceWarning,
        Lasso,
        MatchingPursuit,
    )
    from cdl_lightning.codes import Codes
    from cdl_lightning.estimators.classifier import DictionaryClassifier
    from cdl_lightning.estimators.detector import DictionaryDetector
    from cdl_lightning.estimators.learner import DictionaryLearner
    from cdl_lightning.imaging.compression import compress
    from cdl_lightning.imaging.denoising import denoise
    from cdl_lightning.imaging.inpainting import inpaint
    from cdl_lightning.incoherence import coherence, guaranteed_sparsity, welch_bound
    from cdl_lightning.layer import DictionaryLayer
    from cdl_lightning.losses import nt_xent
    from cdl_lightning.model import Model
    from cdl_lightning.preprocessing import Preprocessing
    from cdl_lightning.storage import load, save
    from cdl_lightning.training.callbacks.assignment import AtomAssignment
    from cdl_lightning.training.callbacks.monitor import DictionaryMonitor
    from cdl_lightning.training.callbacks.refinement import KSVDRefinement
    from cdl_lightning.training.datamodule import VectorDataModule
    from cdl_lightning.training.module import SimCDL
    from cdl_lightning.training.negatives import MemoryBank, MomentumQueue
    from cdl_lightning.training.recipe import Recipe
    from cdl_lightning.updates.penalties import IDB, IDL, ITDB
