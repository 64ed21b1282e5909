"""A picture, a sound or an array, by the file's suffix; and a result written in its manner."""

from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from numpy import ndarray

from cdl_lightning.base.files import atomic
from cdl_lightning.reading.arrays import map_npy
from cdl_lightning.reading.pictures import PictureFile, read_picture, write_picture
from cdl_lightning.reading.sounds import SoundFile, read_sound, write_sound


@dataclass(frozen=True)
class ArrayFile:
    values: ndarray

    def suffixes(self) -> set[str]:
        """An array that is laid out as a picture may become one."""
        is_picture = self.values.ndim == 2 or self.values.shape[2:] in ((2,), (3,), (4,))
        usual = self.values.dtype in (np.uint8, np.uint16) or (
            self.values.ndim == 2 and self.values.dtype in (np.int32, np.float32)
        )
        return PictureFile(self.values).suffixes() if is_picture and usual else set()


Media = PictureFile | SoundFile | ArrayFile


def read_media(path: Path) -> Media:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file; check the path")
    suffix = path.suffix.lower()
    if suffix == ".npy":
        return ArrayFile(map_npy(path))
    return read_sound(path) if suffix == ".wav" else read_picture(path)


def check_target(media: Media, source: Path, path: Path) -> None:
    """Refuse, before the work is done, a result that could not be written as ``source`` was."""
    if isinstance(media, PictureFile) and media.converted_from:
        raise ValueError(
            f"{source} is in {media.converted_from}, which is not written; convert it to RGB first"
        )
    allowed = media.suffixes() | {".npy"}
    if path.suffix.lower() not in allowed:
        kept = (
            f"{media.subtype} sound"
            if isinstance(media, SoundFile)
            else "depth, channels or profile"
        )
        raise ValueError(
            f"{path} could not keep the {kept} of {source}; use {', '.join(sorted(allowed))}"
        )


def write_media(media: Media, values: ndarray, path: Path) -> None:
    """Write ``values`` in the manner of ``media``."""
    if path.suffix.lower() == ".npy":
        with atomic(path) as draft, draft.open("wb") as file:
            np.save(file, values)
    elif isinstance(media, SoundFile):
        write_sound(replace(media, values=values), path)
    else:
        tags = media.tags if isinstance(media, PictureFile) else {}
        write_picture(PictureFile(values, tags), path)
