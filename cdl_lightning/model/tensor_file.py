"""The form that models, indexes and watchers' states share: a JSON header and named tensors.

The file is a safetensors file, so reading it runs no code. The header stands in its metadata under
a key that says what the file is, and holds a format version and a checksum.
"""

import hashlib
import json
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import safetensors
import safetensors.torch
import torch
from torch import Tensor

from cdl_lightning.base import files

Json = dict[str, Any]
Tensors = dict[str, Tensor]


class NewerFormatError(ValueError):
    """A later release wrote the file."""


class Contents(NamedTuple):
    header: Json
    tensors: Tensors


class Sealed(NamedTuple):
    """Contents as they are stored: the header is text, and includes the version and checksum."""

    header: str
    tensors: Tensors


@dataclass(frozen=True)
class FileFormat:
    key: str
    """The header's key in the metadata."""
    noun: str
    """What such a file is, for messages."""
    version: int
    """The one that this release writes."""
    first_version_with_checksum: int = 1

    def seal(self, contents: Contents) -> Sealed:
        header = {"format_version": self.version, **contents.header}
        header["checksum"] = checksum(header, contents.tensors)
        return Sealed(to_json(header), contents.tensors)

    def unseal(self, sealed: Sealed) -> Contents:
        """Check the version and the checksum. The header keeps its ``format_version``."""
        header = json.loads(sealed.header)
        version = header["format_version"]
        if version > self.version:
            raise NewerFormatError(
                f"it has format version {version}, and this release reads up to "
                f"{self.version}; upgrade cdl_lightning"
            )
        if version >= self.first_version_with_checksum:
            stored_checksum = header.pop("checksum")
            if stored_checksum != checksum(header, sealed.tensors):
                raise ValueError("it is damaged, as its checksum does not match")
        return Contents(header, sealed.tensors)

    def write(self, path: files.Location, sealed: Sealed) -> None:
        """Write the file atomically."""
        with files.atomic(path) as draft:
            try:
                safetensors.torch.save_file(sealed.tensors, draft, {self.key: sealed.header})
            except safetensors.SafetensorError as error:  # It wraps a full disk's OSError in this.
                raise OSError(f"{path} could not be written: {error}") from error

    def read(self, path: files.Location) -> Sealed:
        """The unchecked header, and the tensors mapped into memory."""
        with safetensors.safe_open(files.local_copy(path), "pt") as file:
            metadata = file.metadata() or {}
            if self.key not in metadata:
                raise ValueError(f"it holds tensors, but not a cdl_lightning {self.noun}")
            names = file.keys()
            return Sealed(metadata[self.key], {name: file.get_tensor(name) for name in names})

    def is_format_of(self, path: files.Location) -> bool:
        if not files.is_file(path):
            return False
        try:
            self.read(path)
        except (safetensors.SafetensorError, ValueError):
            return False
        return True


MODEL = FileFormat("cdl_lightning", "model", version=7, first_version_with_checksum=2)
INDEX = FileFormat("cdl_lightning_index", "index", version=2)


def to_json(value: object) -> str:
    """JSON, in which NumPy's scalars and bytes are plain numbers and text."""
    return json.dumps(value, default=_plain_value)


def _plain_value(value: bytes | np.generic) -> object:
    return value.decode() if isinstance(value, bytes) else value.item()


def checksum(header: Json, tensors: Tensors) -> str:
    """SHA-256 of the header's JSON, and of each tensor's name, type, shape and bytes."""
    digest = hashlib.sha256(to_json(header).encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if tensor.numel():
            digest.update(tensor.flatten().view(torch.uint8).numpy().data)
    return digest.hexdigest()
