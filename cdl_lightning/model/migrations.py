"""Older formats of a model, rewritten as the present one when they are read.

Each function takes the contents of one format to the next, and may change them in place.
"""

import math

import torch

from cdl_lightning.base.tensors import unit_rows
from cdl_lightning.model.tensor_file import Contents, Json, Tensors

# The tensors that format 1 had for each of its steps.
_STEP_TENSORS = {"Standardise": ("mean", "spread"), "Whiten": ("directions", "variances")}
# Format 4's names for the fields of a recording's head and of its windowing, and the present ones.
_SERIES_FIELDS = {
    "bar": "limit_score",
    "clean": "is_clean",
    "stretch": "block_length",
}
_SERIES_TENSORS = {
    "head.spreads": "head.usual_residuals",
    "head.medians": "head.residual_medians",
    "head.tails": "head.residual_tails",
    "head.units": "head.channel_profiles",
    "head.maxima": "head.block_maxima",
    "head.last_steps": "head.last_samples",
}
_WINDOWING_FIELDS = {
    "step": "time_step",
    "views": "descriptors",
    "wrapping": "wrapping_counters",
}


def migrate(contents: Contents) -> Contents:
    version = contents.header["format_version"]
    # Format 4 only added a coder, so format 3 is read as format 4.
    steps = {1: _from_format_1, 2: _from_format_2, 4: _from_format_4}
    for source_version, step in steps.items():
        if version <= source_version:
            contents = step(contents)
    return contents


def _from_format_1(contents: Contents) -> Contents:
    """It had flags in place of the steps, and the fields of both heads side by side."""
    old_header, old_tensors = contents
    tensors: Tensors = {"atoms": old_tensors["atoms"]}
    steps = _steps_of_format_1(old_header)
    for number, step in enumerate(steps):
        for name in old_tensors.keys() & _STEP_TENSORS.get(step["name"], ()):
            tensors[f"steps.{number}.{name}"] = old_tensors[name]

    head = None
    if "groups" in old_tensors:
        tensors["head.groups"] = old_tensors["groups"]
        if old_header["task"] == "classify":
            head = {"name": "Classifier"}
            head |= {key: old_header[key] for key in ("classes", "joint_share", "temperature")}
            if "offsets" in old_tensors:
                tensors["head.offsets"] = old_tensors["offsets"]
        else:  # Its hashes of the training rows are dropped: they had no effect on any new row.
            head = {"name": "Detector", "threshold": old_header["threshold"]}

    schema = {key: old_header[key] for key in ("id_column", "image_shape", "column_major")}
    schema["table"] = [{"name": name} for name in old_header["columns"] or ()]
    schema["shape"] = [old_header["n_inputs"]]
    header = {key: old_header[key] for key in ("task", "coder", "summary")}
    return Contents(header | {"schema": schema, "steps": steps, "head": head}, tensors)


def _steps_of_format_1(header: Json) -> list[Json]:
    flags = header["preprocessing"]
    steps: list[Json] = []
    if flags["edges"]:
        steps.append({"name": "Edges", "image_shape": header["image_shape"]})
    if flags["centre"] or flags["scale"] != "none":
        steps.append({"name": "Standardise"})
    if flags["compress"]:
        steps.append({"name": "Compress"})
    if flags["whiten"]:
        steps.append({"name": "Whiten", "ridge": flags["whiten"]})
    if flags["constant"]:
        steps.append({"name": "AppendConstant", "size": flags["constant"]})
    if flags["unit"]:
        steps.append({"name": "UnitLength"})
    return steps


def _from_format_2(contents: Contents) -> Contents:
    """It had a recording's windowing in the schema, and other names for a table's coefficients."""
    header, tensors = contents
    windowing = header["schema"].pop("windowing", None)
    if windowing and header["head"]:
        del windowing["channels"]["windowing"]
        header["head"]["windowing"] = windowing
    if "head.votes" in tensors:
        tensors["head.coefficients"] = tensors.pop("head.votes")
        tensors["head.intercept"] = tensors.pop("head.shares")
    return contents


def _from_format_4(contents: Contents) -> Contents:
    """Every model had a dictionary, and every head had groups of atoms.

    A model of rows keeps its dictionary, also where only ``encode`` uses it. A recording's
    head had other names for most of its fields.
    """
    header, tensors = contents
    head = header["head"]
    if head is None:
        return contents
    if head["name"] == "Classifier":
        head["name"] = "ResidualClassifier"
    elif head["name"] == "PrototypeClassifier":
        del head["joint_share"]
        tensors["head.prototype_classes"] = tensors.pop("head.groups")
        _take_prototypes_from_atoms(contents)
    elif head["name"] in ("Clusters", "SequenceHead"):
        del head["joint_share"]
        del tensors["head.groups"]
        head["are_clusters"] = header["task"] == "cluster"
    elif head["name"] == "SeriesHead":
        _rename_keys(head, _SERIES_FIELDS)
        _rename_keys(head["windowing"], _WINDOWING_FIELDS)
        _rename_keys(tensors, _SERIES_TENSORS)
    if head["name"] == "SequenceHead":
        tensors["head.atoms"] = unit_rows(tensors.pop("atoms").double())
        header["coder"] = None
    return contents


def _rename_keys(entries: Json | Tensors, new_names: dict[str, str]) -> None:
    """Rename the keys that are there. A file of an earlier format lacks some of them."""
    for old_name, new_name in new_names.items():
        if old_name in entries:
            entries[new_name] = entries.pop(old_name)


def _take_prototypes_from_atoms(contents: Contents) -> None:
    """An atom was a prototype with the preprocessing's constant appended, scaled to unit length.

    The constant stays in the rows, so the kernel gives its column a weight of zero.
    """
    header, tensors = contents
    atoms = tensors["atoms"].double()
    n_columns = atoms.shape[1] - 1
    constant = header["steps"][-1]["size"] * math.sqrt(n_columns)
    tensors["head.prototypes"] = atoms * (constant / atoms[:, -1:])
    weights = tensors["head.column_weights"]
    tensors["head.column_weights"] = torch.nn.functional.pad(weights, (0, 1))


def migrate_module_argument(argument: Json | str) -> Json:
    """One of SimCDL's parts in LightningCLI's notation, which checkpoints have from format 3 on."""
    if isinstance(argument, str):
        return {"class_path": argument}
    if "class_path" in argument:
        return argument
    if "shape" in argument:
        n_atoms, n_features = argument["shape"]
        init_args = {"n_features": n_features, "n_atoms": n_atoms, "coder": argument["coder"]}
        return {"class_path": "cdl_lightning.DictionaryLayer", "init_args": init_args}
    init_args = {key: value for key, value in argument.items() if key != "name"}
    class_name = argument.get("class", argument["name"])
    return {"class_path": f"cdl_lightning.{class_name}", "init_args": init_args}
