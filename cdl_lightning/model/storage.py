"""The model file: tensors and one JSON header in safetensors. Reading it runs no code."""

from __future__ import annotations

import json
import pickle
import zipfile
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import nn

from cdl_lightning.base import files
from cdl_lightning.coders import Coder
from cdl_lightning.model.format import Tensors, assemble, describe, require_answers
from cdl_lightning.model.model import Model

MODEL_FILE = "model.safetensors"
CHECKPOINT_KEY = "cdl"
_HEADER_KEY, INDEX_KEY = "cdl_lightning", "cdl_lightning_index"


def save(model: Model, path: files.Location) -> None:
    """Write ``model`` atomically."""
    require_answers(model)
    header, tensors = describe(model)
    with files.atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {_HEADER_KEY: header}))


def load(
    path: files.Location, coder: Coder | None = None, encoder: nn.Module | None = None
) -> Model:
    """The model in a model file, a run folder or a checkpoint; ``cdl.load`` has the arguments."""
    if is_index(path):
        raise ValueError(f"{path} is an index, not a model: use cdl search")
    path = path if files.is_file(path) else files.join(path, MODEL_FILE)
    if not files.is_file(path):
        raise FileNotFoundError(f"{path}: no such model; give a run folder or its {MODEL_FILE}")
    try:
        return assemble(*_read(files.local_copy(path)), coder, encoder)
    except (safetensors.SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(
            f"{path} is cut off, or is not a model file; use a run's {MODEL_FILE}"
        ) from error
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); train or copy it again") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def is_index(path: files.Location) -> bool:
    if not files.is_file(path):
        return False
    try:
        with safetensors.safe_open(files.local_copy(path), "pt") as file:
            return INDEX_KEY in (file.metadata() or {})
    except safetensors.SafetensorError:
        return False


def in_checkpoint(checkpoint: Any) -> tuple[str, Tensors]:
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise ValueError("it is a PyTorch file, not a model file or a checkpoint of cdl_lightning")
    header, tensors = (checkpoint[CHECKPOINT_KEY][key] for key in ("header", "tensors"))
    if "atoms" not in tensors:  # Format 1 left them to the module.
        tensors = tensors | {"atoms": checkpoint["state_dict"]["layer.weight"]}
    return header, tensors


def _read(path: Path) -> tuple[str, Tensors]:
    with path.open("rb") as start:
        is_checkpoint = start.read(4) == b"PK\x03\x04" and zipfile.is_zipfile(path)
    if is_checkpoint:
        return in_checkpoint(torch.load(path, "cpu", weights_only=True))
    with safetensors.safe_open(path, "pt") as file:
        header = (file.metadata() or {}).get(_HEADER_KEY)
        if header is None:
            raise ValueError("it holds tensors, but not a cdl_lightning model")
        return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
