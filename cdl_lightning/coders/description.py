"""A coder as a name and plain settings, for model files, checkpoints and messages."""

import reprlib
from dataclasses import asdict
from typing import NamedTuple

from cdl_lightning.coders.base import Coder
from cdl_lightning.coders.group_lasso import GroupLasso
from cdl_lightning.coders.lasso import BasisPursuit, Lasso
from cdl_lightning.coders.omp import OMP, MatchingPursuit
from cdl_lightning.coders.shortlist import ShortlistOMP
from cdl_lightning.coders.simultaneous import SimultaneousOMP
from cdl_lightning.coders.threshold import Threshold

# The coders that a file can hold, and so the only ones that opening a file can build.
BUILT_IN: tuple[type, ...] = (
    OMP,
    ShortlistOMP,
    MatchingPursuit,
    SimultaneousOMP,
    Lasso,
    GroupLasso,
    BasisPursuit,
    Threshold,
)


class CoderDescription(NamedTuple):
    name: str
    """That of its class, or of a user's function."""
    settings: dict[str, object] | None
    """The arguments that build it again. None for a user's own coder."""

    def __str__(self) -> str:
        settings = self.settings or {}
        arguments = [f"{name}={reprlib.repr(value)}" for name, value in settings.items() if value]
        return f"{self.name}({', '.join(arguments)})"


def describe_coder(coder: Coder) -> CoderDescription:
    if type(coder) not in BUILT_IN:
        return CoderDescription(getattr(coder, "__name__", type(coder).__name__), settings=None)
    settings = asdict(coder)  # type: ignore[call-overload]
    settings.pop("backend", None)  # It belongs to a machine, and not to a model.
    return CoderDescription(type(coder).__name__, settings)


def build_coder(description: CoderDescription) -> Coder:
    """The inverse of ``describe_coder``. It imports nothing, so a file cannot run code by it."""
    classes = {kind.__name__: kind for kind in BUILT_IN}
    if description.settings is None or description.name not in classes:
        raise ValueError(
            f"it was trained with the coder {description.name}, and files hold no code: "
            "pass it in, as cdl.load(path, coder=...) or load_from_checkpoint(path, layer=...)"
        )
    return classes[description.name](**description.settings)


def sparsity_of(coder: Coder) -> int | None:
    """The most atoms in a code, for a coder that has such a setting."""
    return getattr(coder, "sparsity", None)
