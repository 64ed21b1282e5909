"""The model file: tensors and one JSON header in safetensors. Reading it runs no code."""

from __future__ import annotations

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cdl_lightning import coders
from cdl_lightning.base.files import atomic
from cdl_lightning.coders import Coder
from cdl_lightning.data.preprocessing import Preprocessing, Preprocessor
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.model import Model

FORMAT_VERSION = 1
MODEL_FILE = "model.safetensors"
_HEADER_KEY = "cdl_lightning"
_STATISTICS = ("mean", "spread", "directions", "variances")
_MODEL_TENSORS = ("groups", "offsets", "fitted_rows")
_MODEL_VALUES = (
    "task",
    "joint_share",
    "temperature",
    "threshold",
    "columns",
    "id_column",
    "column_major",
    "summary",
)


def save(model: Model, path: str | os.PathLike[str]) -> None:
    """Write ``model`` atomically."""
    header, tensors = describe(model)
    tensors["atoms"] = model.layer.weight.detach().cpu().contiguous()
    with atomic(path) as draft:
        draft.write_bytes(safetensors.torch.save(tensors, {_HEADER_KEY: header}))


def load(path: str | os.PathLike[str], coder: Coder | None = None) -> Model:
    """Open a model file, or the model in a run folder.

    Args:
        coder: Replaces the saved coder. A model trained with a coder of your own needs it.
    """
    path = Path(path) / MODEL_FILE if Path(path).is_dir() else Path(path)
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such model; give a run folder or its {MODEL_FILE}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            header = (file.metadata() or {}).get(_HEADER_KEY)
            if header is None:
                raise ValueError("it holds tensors, but not a cdl_lightning model")
            fields = read_header(header)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        layer = DictionaryLayer.from_atoms(tensors["atoms"], coder or build_coder(fields["coder"]))
        layer.weight.data = tensors["atoms"]  # To the last bit, not normalised once more.
        return assemble(fields, tensors, layer)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is cut off, or is not a model file ({error}); use a run's {MODEL_FILE}"
        ) from error
    except (KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); train or copy it again") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def describe(model: Model) -> tuple[str, dict[str, Tensor]]:
    """The JSON header and the tensors of everything but the atoms."""
    prep, classes = model.preprocessor, model.classes
    if classes is not None and classes.dtype.kind == "S":
        classes = classes.astype(str)
    fields = {
        "format_version": FORMAT_VERSION,
        "coder": describe_coder(model.layer.coder),
        "preprocessing": asdict(prep.steps),
        "n_inputs": prep.n_inputs,
        "image_shape": prep.image_shape,
        "classes": None if classes is None else classes.tolist(),
        **{name: getattr(model, name) for name in _MODEL_VALUES},
    }
    tensors = {name: getattr(prep, name) for name in _STATISTICS}
    tensors |= {name: getattr(model, name) for name in _MODEL_TENSORS}
    present = {name: t.cpu().contiguous() for name, t in tensors.items() if t is not None}
    return json.dumps(fields, default=lambda scalar: scalar.item()), present


def read_header(header: str) -> dict[str, Any]:
    fields = json.loads(header)
    if fields["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {fields['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade cdl_lightning"
        )
    return fields


def assemble(fields: dict[str, Any], tensors: dict[str, Tensor], layer: DictionaryLayer) -> Model:
    """The inverse of ``describe``, around a layer that has the atoms."""
    tensors = {name: tensor.cpu() for name, tensor in tensors.items()}
    preprocessor = Preprocessor(
        Preprocessing(**fields["preprocessing"]),
        fields["n_inputs"],
        tuple(fields["image_shape"]) if fields["image_shape"] else None,
        *(tensors.get(name) for name in _STATISTICS),
    )
    values: dict[str, Any] = {name: fields[name] for name in _MODEL_VALUES}
    values.update({name: tensors.get(name) for name in _MODEL_TENSORS})
    classes = None if fields["classes"] is None else np.array(fields["classes"])
    model = Model(layer, preprocessor, classes=classes, **values)
    grouped = model.groups is None or model.groups.shape == (layer.n_atoms,)
    if (
        not grouped
        or preprocessor(torch.zeros(1, fields["n_inputs"]))[0].shape[1] != layer.n_features
    ):
        raise ValueError("its atoms do not match its preprocessing or groups; train it again")
    return model


def describe_coder(coder: Any) -> dict[str, Any]:
    """A built-in coder's name and settings. The back end belongs to a machine, not to a model."""
    if type(coder) not in coders.BUILT_IN:
        return {"name": "custom", "class": getattr(coder, "__name__", type(coder).__name__)}
    settings = {name: value for name, value in asdict(coder).items() if name != "backend"}
    return {"name": type(coder).__name__, **settings}


def coder_text(coder: Coder) -> str:
    settings = describe_coder(coder)
    name = settings.pop("name")
    return f"{name}({', '.join(f'{k}={v}' for k, v in settings.items() if v is not None)})"


def build_coder(description: dict[str, Any]) -> Coder:
    settings = dict(description)
    name = settings.pop("name")
    for kind in coders.BUILT_IN:
        if kind.__name__ == name:
            return kind(**settings)
    raise ValueError(
        f"it was trained with the coder {settings.get('class', name)}, and files hold no code: "
        "pass it in, as cdl.load(path, coder=...) or load_from_checkpoint(path, layer=...)"
    )
