"""A model as one JSON header and named tensors, in a model file or in a checkpoint.

An index file has the same form, and uses the same reader and writer. Reading runs no code.
"""

import hashlib
import json
import pickle
import zipfile
from collections.abc import Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor, nn

from cdl_lightning import catalog, coders
from cdl_lightning.base import files
from cdl_lightning.coders import Coder
from cdl_lightning.data.preprocessing import STEPS, Preprocessor
from cdl_lightning.data.schema import Schema, with_tuples
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model.encoder import Encoder
from cdl_lightning.model.migrations import FORMAT_VERSION, migrate
from cdl_lightning.model.model import Dictionary, Model

Tensors = dict[str, Tensor]
MODEL_FILE = "model.safetensors"
CHECKPOINT_KEY = "cdl"
_HEADER_KEY, INDEX_KEY = "cdl_lightning", "cdl_lightning_index"


def save(model: Model, path: files.Location) -> None:
    """Write ``model`` atomically."""
    require_answers(model)
    write_tensors(path, _HEADER_KEY, *describe(model))


def load(path: files.Location, coder: Coder | None = None, encoder: Any = None) -> Model:
    """The model in a model file, a run folder or a checkpoint; ``cdl.load`` has the arguments."""
    if is_index(path):
        raise ValueError(f"{path} is an index, not a model: use cdl search")
    path = path if files.is_file(path) else files.join(path, MODEL_FILE)
    if not files.is_file(path):
        raise FileNotFoundError(f"{path}: no such model; give a run folder or its {MODEL_FILE}")
    try:
        return assemble(*_read(files.local_copy(path)), coder, encoder)
    except (safetensors.SafetensorError, pickle.UnpicklingError) as error:
        raise ValueError(f"{path} is cut off, or is not a model file ({MODEL_FILE})") from error
    except (json.JSONDecodeError, KeyError, TypeError, AttributeError, RuntimeError) as error:
        raise ValueError(f"{path} is damaged ({error!r}); train or copy it again") from error
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error


def is_index(path: files.Location) -> bool:
    try:
        return files.is_file(path) and bool(read_tensors(path, INDEX_KEY))
    except (safetensors.SafetensorError, ValueError):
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
    return read_tensors(path, _HEADER_KEY)


def read_tensors(path: files.Location, key: str) -> tuple[str, Tensors]:
    """The header under ``key`` in a safetensors file, and its memory-mapped tensors."""
    with safetensors.safe_open(files.local_copy(path), "pt") as file:
        header = (file.metadata() or {}).get(key)
        if header is None:
            raise ValueError("it holds tensors, but not a cdl_lightning model")
        return header, {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118


def write_tensors(path: files.Location, key: str, header: str, tensors: Tensors) -> None:
    with files.atomic(path) as draft:
        try:
            safetensors.torch.save_file(tensors, draft, {key: header})
        except safetensors.SafetensorError as error:  # It wraps a full disk's OSError in this.
            raise OSError(f"{path} could not be written: {error}") from error


def to_json(value: Any) -> str:
    return json.dumps(value, default=lambda v: v.decode() if isinstance(v, bytes) else v.item())


def describe(model: Model) -> tuple[str, Tensors]:
    tensors = {"atoms": model.dictionary.weight}
    steps = model.preprocessor.steps
    header = {
        "format_version": FORMAT_VERSION,
        "task": model.task,
        "schema": asdict(model.schema),
        "steps": [_pack(step, f"steps.{i}.", tensors) for i, step in enumerate(steps)],
        "coder": describe_coder(model.dictionary.coder),
        "head": model.head and _pack(model.head, "head.", tensors),
        "summary": model.summary,
    }
    tensors = {name: t.cpu().contiguous().clone() for name, t in tensors.items()}
    return to_json(header | {"checksum": checksum(header, tensors)}), tensors


def checksum(header: dict[str, Any], tensors: Tensors) -> str:
    digest = hashlib.sha256(to_json(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()


def assemble(
    text: str, tensors: Tensors, coder: Coder | None = None, encoder: nn.Module | None = None
) -> Model:
    """The inverse of ``describe``, for this format and every earlier one."""
    header, tensors = json.loads(text), {n: t.cpu().clone() for n, t in tensors.items()}
    has_checksum = 2 <= header["format_version"] <= FORMAT_VERSION
    if has_checksum and header.pop("checksum") != checksum(header, tensors):
        raise ValueError("it is damaged, as its checksum does not match; train or copy it again")
    header, tensors = migrate(header, tensors)
    schema = Schema.from_plain(header["schema"])
    steps = tuple(
        _unpack(step, (*STEPS, Encoder), _under(f"steps.{i}.", tensors), encoder)
        for i, step in enumerate(header["steps"])
    )
    preprocessor = Preprocessor(steps, schema.n_features)
    if encoder is not None and not preprocessor.find(Encoder):
        raise ValueError("it was trained without an encoder, so it takes none")
    if head := header["head"]:
        head = _unpack(head, [catalog.find(catalog.HEADS[head["name"]])], _under("head.", tensors))
    layer = DictionaryLayer.from_atoms(tensors["atoms"], coder or build_coder(header["coder"]))
    width = preprocessor(torch.zeros(1, schema.n_features))[0].shape[1]
    codes_rows = not head or head.input_kind == "rows"
    has_groups = not head or head.groups.shape == (layer.n_atoms,)
    if (codes_rows and width != layer.n_features) or not has_groups:
        raise ValueError("its atoms do not match its preprocessing or groups; train it again")
    dictionary = replace(Dictionary.copy_of(layer), weight=tensors["atoms"])
    summary = to_json(header["summary"])
    model = Model(schema, preprocessor, dictionary, head, header["task"], summary)
    require_answers(model)
    return model


def require_answers(model: Model) -> None:
    """Refuse a model that would answer NaN."""
    parts = (model.dictionary, *model.preprocessor.steps, *[model.head] * bool(model.head))
    numbers = [v for part in parts for v in vars(part).values() if isinstance(v, Tensor | float)]
    raw = torch.zeros(2, model.schema.n_features, dtype=torch.float64)
    for step in model.preprocessor.steps:  # A later step would take a NaN for a missing entry.
        numbers.append(raw := step(raw))
    broken = any(torch.as_tensor(number).isnan().any() for number in numbers)
    broken = broken or not (raw.isfinite().all() and model.dictionary.weight.isfinite().all())
    if broken or (model.classes is not None and not getattr(model.head, "temperature", 1) > 0):
        raise ValueError("it is damaged, and would answer NaN; train or copy it again")


def _pack(part: Any, prefix: str, tensors: Tensors) -> dict[str, Any]:
    """The plain fields of a step or a head. Its tensors go into ``tensors``."""
    plain: dict[str, Any] = {"name": type(part).__name__}
    for name, value in ((field.name, getattr(part, field.name)) for field in fields(part)):
        if isinstance(value, nn.Module):
            weights = value.state_dict().items()
            tensors |= {f"{prefix}{name}.{k}": t for k, t in weights if torch.is_tensor(t)}
            plain[name] = type(value).__name__
        elif isinstance(value, Tensor):
            tensors[prefix + name] = value
        else:
            plain[name] = asdict(value) if hasattr(value, "__dataclass_fields__") else value
    return plain


def _unpack(
    plain: dict[str, Any], kinds: Sequence[type], tensors: Tensors, encoder: nn.Module | None = None
) -> Any:
    values = with_tuples(plain)
    kind = {kind.__name__: kind for kind in kinds}[values.pop("name")]
    if kind is not Encoder:
        return kind(**values | tensors)
    if encoder is None:
        raise ValueError(
            f"it was trained with an encoder ({values['network']}), and files hold no code: pass "
            "a network like it, as cdl.load(path, encoder=...), to receive the saved weights"
        )
    step = Encoder.copy_of(encoder, values["shape"], values["width"], "cpu")
    own = {k: v for k, v in step.network.state_dict().items() if not torch.is_tensor(v)}
    try:
        step.network.load_state_dict(own | _under("network.", tensors), assign=True)
    except RuntimeError as error:
        raise ValueError(f"the encoder is unlike the one that was trained: {error}") from error
    return step


def _under(prefix: str, tensors: Tensors) -> Tensors:
    return {name[len(prefix) :]: t for name, t in tensors.items() if name.startswith(prefix)}


def describe_coder(coder: Any) -> dict[str, Any]:
    """A built-in coder's name and settings. The back end belongs to a machine, not to a model."""
    if type(coder) not in coders.BUILT_IN:
        return {"name": "custom", "class": getattr(coder, "__name__", type(coder).__name__)}
    settings = {name: value for name, value in asdict(coder).items() if name != "backend"}
    return {"name": type(coder).__name__, **settings}


def coder_text(coder: Coder) -> str:
    settings = describe_coder(coder)
    name = settings.pop("name")
    return f"{name}({', '.join(f'{k}={v}' for k, v in settings.items() if v)})"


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
