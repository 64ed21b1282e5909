"""What the reference covers. The site's build and tests/test_reference.py both read this."""

import inspect
import pkgutil
from functools import cached_property

import cdl_lightning as cdl

# Functions that a public module takes from another, and offers as its own.
REEXPORTED = ["metrics.overlaps"]

# Classes that users subclass, though the package's top level does not name them.
BASE_CLASSES = [
    "dictionary.penalties.Penalty",
    "training.augmentations.Augmentation",
    "training.negatives.Negatives",
]

# Classes that users are handed, and do not construct.
RESULTS = [
    "dictionary.coherence.Overlaps",
    "jobs.detection.faults.Fault",
    "jobs.recordings.watcher.Watcher",
    "model.heads.Interval",
    "model.reasons.Explanation",
    "model.reasons.Reason",
    "restoration.compression.Compressed",
    "sae.export.SAEExport",
    "jobs.run.Run",
    "training.state.FitState",
]

# A method that overrides one of another library is a hook for that library, except for these.
CALLED_BY_USERS = {"__call__", "forward", "update", "compute", "score"}

# Sphinx's own mark, here for a member that only other parts of the package use.
INTERNAL = ":meta private:"


def exported() -> dict[str, object]:
    """The top-level names and the members of the public modules, by their path after ``cdl.``."""
    found = {name: getattr(cdl, name) for name in cdl.__all__}
    for prefix, module in list(found.items()):
        if not inspect.ismodule(module):
            continue
        for name, member in vars(module).items():
            path = f"{prefix}.{name}"
            is_its_own = getattr(member, "__module__", "").startswith(module.__name__)
            if (is_its_own and not name.startswith("_")) or path in REEXPORTED:
                found[path] = member
    return found


def entries() -> dict[str, object]:
    """Everything that has an entry in the reference, by its path within the package."""
    found = exported()
    for path in [*BASE_CLASSES, *RESULTS]:
        module, _, name = path.rpartition(".")
        found[path] = pkgutil.resolve_name(f"cdl_lightning.{module}:{name}")
    return found


def our_classes(cls: type) -> list[type]:
    """The class, and those of its bases that this package defines."""
    return [base for base in cls.__mro__ if base.__module__.startswith("cdl_lightning.")]


def members(cls: type) -> dict[str, type]:
    """The public methods and properties of a class, each with the class that documents it."""
    ours = our_classes(cls)
    foreign = {name for base in cls.__mro__ if base not in ours for name in vars(base)}
    hooks = foreign - CALLED_BY_USERS
    owners: dict[str, type] = {}
    for base in ours:
        for name, member in vars(base).items():
            is_public = not name.startswith("_") or name in CALLED_BY_USERS
            if not is_public or name in hooks or not _is_our_code(member):
                continue
            if name not in owners or not vars(owners[name])[name].__doc__:
                owners[name] = base
    return {
        name: owner
        for name, owner in owners.items()
        if INTERNAL not in (vars(owner)[name].__doc__ or "")
    }


def is_property(member: object) -> bool:
    return isinstance(member, property | cached_property)


def _is_our_code(member: object) -> bool:
    """False for data, and for the methods that scikit-learn adds to its estimators' classes."""
    if is_property(member):
        return True
    return inspect.isroutine(member) and getattr(member, "__module__", "").startswith("cdl_")
