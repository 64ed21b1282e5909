"""A model as a header and named tensors, in a model file or in a checkpoint."""

import json
import pickle
import zipfile
from dataclasses import asdict, fields, is_dataclass, replace
from pathlib import Path
from typing import Protocol

import safetensors
import torch
from torch import Tensor, nn

from cdl_lightning import catalog
from cdl_lightning.base import files
from cdl_lightning.base.complex_numbers import as_complex_rows, as_real_rows
from cdl_lightning.coders import Coder
from cdl_lightning.coders.description import CoderDescription, build_coder, describe_coder
from cdl_lightning.data.preprocessing import STEPS, Preprocessor
from cdl_lightning.data.preprocessing.steps import Step
from cdl_lightning.data.schema import Schema, with_tuples
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.body import Dictionary
from cdl_lightning.model.encoder import LINEAR_CLASS_PATH, Encoder, blank_linear, is_plain_linear
from cdl_lightning.model.heads import ClassifyingHead, Head
from cdl_lightning.model.migrations import migrate
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import INDEX, MODEL, Contents, Json, Sealed, Tensors, to_json

MODEL_FILE = "model.safetensors"
CHECKPOINT_KEY = "cdl"
_ZIP_SIGNATURE = b"PK\x03\x04"


class SavesItself(Protocol):
    """A fitted estimator, or an index."""

    def save(self, path: files.Location) -> None: ...


def save(model: Model | SavesItself, path: files.Location) -> None:
    """Write a model atomically, for ``cdl.load`` and ``cdl predict``.

    >>> from tempfile import TemporaryDirectory
    >>> import cdl_lightning as cdl
    >>> model = cdl.Model.of_layer(cdl.DictionaryLayer(n_features=4, n_atoms=6))
    >>> with TemporaryDirectory() as folder:
    ...     cdl.save(model, f"{folder}/model.safetensors")

    Args:
        model: A ``Model``, a fitted estimator that has a ``save`` method, or a ``SparseIndex``.
        path: The file to write or replace: a path, or a URL that fsspec writes.
    """
    if not isinstance(model, Model):
        model.save(path)
        return
    _require_answers(model)
    MODEL.write(path, describe(model))


def load(
    path: files.Location, coder: Coder | None = None, encoder: nn.Module | None = None
) -> Model:
    """The model in a model file, a run folder or a checkpoint; ``cdl.load`` has the arguments."""
    if INDEX.is_format_of(path):
        raise ValueError(f"{path} is an index, not a model: use cdl search")
    if not files.is_file(path):
        path = files.join(path, MODEL_FILE)
    if not files.is_file(path):
        raise FileNotFoundError(f"{path}: no such model; give a run folder or its {MODEL_FILE}")
    try:
        model = assemble(_read(files.local_copy(path)), coder, encoder)
    except (safetensors.SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is cut off, or is not a model file ({MODEL_FILE})") from error
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); train or copy it again") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if coder is not None and model.dictionary is None:
        raise ValueError(f"{path} has no dictionary, so it takes no coder")
    return model


def _read(path: Path) -> Sealed:
    with path.open("rb") as file:
        is_checkpoint = file.read(4) == _ZIP_SIGNATURE and zipfile.is_zipfile(path)
    if is_checkpoint:
        return in_checkpoint(torch.load(path, "cpu", weights_only=True))
    return MODEL.read(path)


def in_checkpoint(checkpoint: object) -> Sealed:
    if not isinstance(checkpoint, dict) or CHECKPOINT_KEY not in checkpoint:
        raise ValueError("it is a PyTorch file, not a model file or a checkpoint of cdl_lightning")
    header = checkpoint[CHECKPOINT_KEY]["header"]
    tensors = checkpoint[CHECKPOINT_KEY]["tensors"]
    if json.loads(header)["format_version"] == 1:  # It left the atoms to the module.
        tensors = {"atoms": checkpoint["state_dict"]["layer.weight"]} | tensors
    return Sealed(header, tensors)


def describe(model: Model) -> Sealed:
    """The model as it is stored. docs/model-file.md lists the fields."""
    steps, tensors = describe_steps(model.preprocessor)
    header: Json = {
        "task": model.task,
        "schema": asdict(model.schema),
        **steps,
        "coder": None,
        "head": None,
        "summary": model.summary,
    }
    if model.dictionary is not None:
        header["coder"] = _describe_coder(model.dictionary.coder)
        tensors["atoms"] = as_real_rows(model.dictionary.weight)
    if model.head is not None:
        catalog.head_path(type(model.head).__name__)  # A file with another head would not open.
        part = _describe_part(model.head, prefix="head.")
        header["head"] = part.header
        tensors |= part.tensors
    return MODEL.seal(Contents(header, separate_copies(tensors)))


def separate_copies(tensors: Tensors) -> Tensors:
    """Copies on the CPU that share no memory, as safetensors requires, and map no file."""
    return {name: tensor.cpu().contiguous().clone() for name, tensor in tensors.items()}


def describe_steps(preprocessor: Preprocessor) -> Contents:
    """The header's field ``steps``, and their tensors."""
    headers = []
    tensors: Tensors = {}
    for number, step in enumerate(preprocessor.steps):
        part = _describe_part(step, prefix=f"steps.{number}.")
        headers.append(part.header)
        tensors |= part.tensors
    return Contents({"steps": headers}, tensors)


def _describe_part(part: Step | Head, prefix: str) -> Contents:
    """The dataclass's name and plain fields, and its tensors under names that begin alike."""
    plain: Json = {"name": type(part).__name__}
    tensors: Tensors = {}
    for field in fields(part):  # type: ignore[arg-type]
        value = getattr(part, field.name)
        if isinstance(value, Tensor):
            tensors[prefix + field.name] = value
        elif isinstance(value, nn.Module):
            plain[field.name] = _network_name(value)
            for name, weight in value.state_dict().items():
                if isinstance(weight, Tensor):
                    tensors[f"{prefix}{field.name}.{name}"] = weight
        elif is_dataclass(value) and not isinstance(value, type):
            plain[field.name] = asdict(value)
        else:
            plain[field.name] = value
    return Contents(plain, tensors)


def _network_name(network: nn.Module) -> str:
    if is_plain_linear(network):
        return LINEAR_CLASS_PATH
    return type(network).__name__


def _describe_coder(coder: Coder) -> Json:
    name, settings = describe_coder(coder)
    if settings is None:
        return {"name": "custom", "class": name}
    return {"name": name, **settings}


def assemble(sealed: Sealed, coder: Coder | None = None, encoder: nn.Module | None = None) -> Model:
    """The inverse of ``describe``, for this format and every earlier one.

    If the model has a dictionary, ``coder`` replaces the saved one.
    """
    contents = migrate(MODEL.unseal(Sealed(sealed.header, separate_copies(sealed.tensors))))
    schema = Schema.from_plain(contents.header["schema"])
    model = Model(
        schema=schema,
        preprocessor=assemble_steps(contents, schema.n_features, encoder),
        dictionary=_assemble_dictionary(contents, schema, coder),
        head=_assemble_head(contents),
        task=contents.header["task"],
        summary_json=to_json(contents.header["summary"]),
    )
    _require_matching_parts(model)
    _require_answers(model)
    return model


def assemble_steps(contents: Contents, n_inputs: int, encoder: nn.Module | None) -> Preprocessor:
    """The inverse of ``describe_steps``, for raw rows of width ``n_inputs``."""
    step_classes = {kind.__name__: kind for kind in STEPS}
    steps: list[Step] = []
    for number, plain in enumerate(contents.header["steps"]):
        values = with_tuples(plain)
        name = values.pop("name")
        tensors = _tensors_under(f"steps.{number}.", contents.tensors)
        if name == Encoder.__name__:
            steps.append(_assemble_encoder(values, tensors, encoder))
        else:
            steps.append(step_classes[name](**values | tensors))
    preprocessor = Preprocessor(tuple(steps), n_inputs)
    if encoder is not None and not preprocessor.find(Encoder):
        raise ValueError("it was trained without an encoder, so it takes none")
    return preprocessor


def _assemble_encoder(values: Json, tensors: Tensors, network: nn.Module | None) -> Encoder:
    """A copy of the user's network, with the saved weights. A linear map is built afresh."""
    if network is None and values["network"] == LINEAR_CLASS_PATH:
        out_features, in_features = tensors["network.weight"].shape
        network = blank_linear(in_features, out_features, bias="network.bias" in tensors)
    if network is None:
        raise ValueError(
            f"it was trained with an encoder ({values['network']}), and files hold no code: pass "
            "a network like it, as cdl.load(path, encoder=...), to receive the saved weights"
        )
    step = Encoder.copy_of(network, values["shape"], values["width"], "cpu")
    state = step.network.state_dict()
    extra_state = {name: value for name, value in state.items() if not torch.is_tensor(value)}
    try:
        step.network.load_state_dict(extra_state | _tensors_under("network.", tensors), assign=True)
    except RuntimeError as error:
        raise ValueError(f"the encoder is unlike the one that was trained: {error}") from error
    return step


def _assemble_dictionary(
    contents: Contents, schema: Schema, coder: Coder | None
) -> Dictionary | None:
    stored_coder = contents.header["coder"]
    if stored_coder is None:
        return None
    weight = contents.tensors["atoms"]
    if schema.is_complex:
        weight = as_complex_rows(weight)
    layer = DictionaryLayer.from_atoms(weight, coder or _assemble_coder(stored_coder))
    return replace(Dictionary.copy_of(layer), weight=weight)  # The layer has checked both.


def _assemble_coder(plain: Json) -> Coder:
    settings = dict(plain)
    name = settings.pop("name")
    if name == "custom":
        return build_coder(CoderDescription(settings["class"], settings=None))
    return build_coder(CoderDescription(name, settings))


def _assemble_head(contents: Contents) -> Head | None:
    if contents.header["head"] is None:
        return None
    values = with_tuples(contents.header["head"])
    head_class = catalog.load(catalog.head_path(values.pop("name")))
    return head_class(**values | _tensors_under("head.", contents.tensors))


def _tensors_under(prefix: str, tensors: Tensors) -> Tensors:
    return {
        name.removeprefix(prefix): tensor
        for name, tensor in tensors.items()
        if name.startswith(prefix)
    }


def _require_matching_parts(model: Model) -> None:
    if model.dictionary is None:
        if model.head is None:
            raise ValueError("it was saved before its model was fitted; open final.ckpt, or resume")
        return
    n_atoms, n_features = model.dictionary.weight.shape
    row, _ = model.preprocessor(torch.zeros(1, model.schema.n_features))
    fits_rows = model.input_kind != "rows" or row.shape[1] == n_features
    groups = None if model.head is None else model.head.atom_groups()
    fits_groups = groups is None or groups.shape == (n_atoms,)
    if not (fits_rows and fits_groups):
        raise ValueError("its atoms do not match its preprocessing or groups; train it again")


def _require_answers(model: Model) -> None:
    """Refuse a model that would answer NaN."""
    has_bad_atoms = model.dictionary is not None and not model.dictionary.weight.isfinite().all()
    has_bad_temperature = isinstance(model.head, ClassifyingHead) and model.head.temperature <= 0
    if (
        has_bad_atoms
        or has_bad_temperature
        or _holds_nan(model)
        or _preprocesses_to_non_finite(model)
    ):
        raise ValueError("it is damaged, and would answer NaN; train or copy it again")


def _holds_nan(model: Model) -> bool:
    parts = [part for part in (*model.preprocessor.steps, model.head) if part is not None]
    values = [value for part in parts for value in vars(part).values()]
    numbers = [torch.as_tensor(value) for value in values if isinstance(value, Tensor | float)]
    return any(number.isnan().any() for number in numbers)


def _preprocesses_to_non_finite(model: Model) -> bool:
    """Each step's result is checked, since the next would take a NaN for a missing entry."""
    rows = torch.zeros(2, model.schema.n_features, dtype=torch.float64)
    for step in model.preprocessor.steps:
        rows = step(rows)
        if not rows.isfinite().all():
            return True
    return False
