"""Older formats, rewritten as the present one when they are read."""

from typing import Any

from torch import Tensor

FORMAT_VERSION = 4
Contents = tuple[dict[str, Any], dict[str, Tensor]]


def migrate(header: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    if header["format_version"] > FORMAT_VERSION:
        raise ValueError(
            f"it has format version {header['format_version']}, and this release reads up to "
            f"{FORMAT_VERSION}; upgrade cdl_lightning"
        )
    # Format 4 only added a coder, so format 3 needs no step.
    for step in (_from_format_1, _from_format_2)[header["format_version"] - 1 :]:
        header, tensors = step(header, tensors)
    return header, tensors


def _from_format_2(header: dict[str, Any], tensors: dict[str, Tensor]) -> Contents:
    """It had a recording's windowing in the schema, and other names for a table's coefficients."""
    windowing = header["schema"].pop("windowing", None)
    if windowing and header["head"]:
        del windowing["channels"]["windowing"]
        header["head"]["windowing"] = windowing
    names = {"head.votes": "head.coefficients", "head.shares": "head.intercept"}
    return header, {names.get(name, name): tensor for name, tensor in tensors.items()}


def _from_format_1(old: dict[str, Any], saved: dict[str, Tensor]) -> Contents:
    """It had flags in place of the steps, and the fields of both heads side by side."""
    flags, tensors = old["preprocessing"], {"atoms": saved["atoms"]}

    def part(name: str, prefix: str, *own: str, **plain: Any) -> dict[str, Any]:
        tensors.update({prefix + key: saved[key] for key in own if key in saved})
        return {"name": name, **plain}

    steps: list[dict[str, Any]] = []
    for taken, name, own, plain in (
        (flags["edges"], "Edges", (), {"image_shape": old["image_shape"]}),
        (flags["centre"] or flags["scale"] != "none", "Standardise", ("mean", "spread"), {}),
        (flags["compress"], "Compress", (), {}),
        (flags["whiten"], "Whiten", ("directions", "variances"), {"ridge": flags["whiten"]}),
        (flags["constant"], "AppendConstant", (), {"size": flags["constant"]}),
        (flags["unit"], "UnitLength", (), {}),
    ):
        if taken:
            steps.append(part(name, f"steps.{len(steps)}.", *own, **plain))
    head = None
    if "groups" in saved and old["task"] == "classify":
        values = {key: old[key] for key in ("classes", "joint_share", "temperature")}
        head = part("Classifier", "head.", "groups", "offsets", **values)
    elif "groups" in saved:
        # Its hashes of the training rows are dropped: they had no effect on any new row.
        head = part("Detector", "head.", "groups", threshold=old["threshold"])
    schema = {key: old[key] for key in ("id_column", "image_shape", "column_major")}
    schema["table"] = [{"name": name} for name in old["columns"] or ()]
    kept = {key: old[key] for key in ("task", "coder", "summary")}
    schema["shape"] = [old["n_inputs"]]
    return kept | {"schema": schema, "steps": steps, "head": head}, tensors


def described_part(part: dict[str, Any] | str) -> dict[str, Any]:
    """Before format 3, a checkpoint had a notation of its own for SimCDL's parts."""
    if isinstance(part, str):
        return {"class_path": part}
    if "class_path" in part:
        return part
    if "shape" in part:
        n_atoms, n_features = part["shape"]
        sizes = {"n_features": n_features, "n_atoms": n_atoms}
        part = {"name": "DictionaryLayer", "coder": part["coder"], **sizes}
    arguments = {name: value for name, value in part.items() if name != "name"}
    path = f"cdl_lightning.{part.get('class', part['name'])}"
    return {"class_path": path, "init_args": arguments}
