"""SimCDL's parts as plain values and back, since a checkpoint loads without running code."""

from __future__ import annotations

from typing import Any

import torch

from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.storage import build_coder, describe_coder
from cdl_lightning.training.negatives import MemoryBank, MomentumQueue, Negatives

_NEGATIVES = {kind.__name__: kind for kind in (MomentumQueue, MemoryBank)}


def describe_layer(layer: DictionaryLayer) -> dict[str, Any]:
    shape, double = list(layer.weight.shape), layer.weight.dtype == torch.float64
    return {"shape": shape, "double": double, "coder": describe_coder(layer.coder)}


def build_layer(shape: list[int], double: bool, coder: dict[str, Any]) -> DictionaryLayer:
    blank = torch.ones(shape, dtype=torch.float64 if double else torch.float32)
    return DictionaryLayer.from_atoms(blank, build_coder(coder))


def describe_negatives(negatives: Negatives) -> dict[str, Any]:
    kind = type(negatives)
    name = kind.__name__ if kind in _NEGATIVES.values() else f"{kind.__module__}.{kind.__name__}"
    return {"name": name, "size": negatives.size, "momentum": negatives.momentum}


def build_negatives(name: str, size: int, momentum: float) -> Negatives:
    if name not in _NEGATIVES:
        raise missing_part("negatives", name)
    return _NEGATIVES[name](size, momentum)


def missing_part(argument: str, name: str) -> ValueError:
    return ValueError(
        f"the checkpoint was trained with {name}, and checkpoints hold no code: pass one in, as "
        f"SimCDL.load_from_checkpoint(path, {argument}=...)"
    )
