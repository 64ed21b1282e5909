"""``export_sae``: a model as a folder that SAELens loads as a ``MatchingPursuitSAE``."""

import json
import sys
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple, Protocol

import safetensors.torch
import torch
from numpy import ndarray
from torch import Tensor

from cdl_lightning.base import files
from cdl_lightning.base.codes import Codes
from cdl_lightning.base.complex_numbers import refuse_complex
from cdl_lightning.base.seeds import numpy_stream
from cdl_lightning.base.tensors import as_tensor
from cdl_lightning.coders import (
    OMP,
    Coder,
    MatchingPursuit,
    ShortlistOMP,
    SimultaneousOMP,
    describe_coder,
)
from cdl_lightning.data.preprocessing import Preprocessor
from cdl_lightning.data.preprocessing.steps import Impute, Standardise, UnitLength
from cdl_lightning.jobs.estimator import ModelEstimator
from cdl_lightning.model.body import Dictionary, UserInput
from cdl_lightning.model.model import Model
from cdl_lightning.model.tensor_file import Json, Tensors, to_json
from cdl_lightning.sae.pursuit import best_decoder, pursue, synthetic_rows

CONFIG_FILE = "cfg.json"
WEIGHTS_FILE = "sae_weights.safetensors"
# SAELens reads a config that names no version in the layout of its releases before 6.
_SAE_LENS_LAYOUT = "6.0.0"
_MAX_MEASURED_ROWS = 1024
# SAELens computes in float32, whose rounding leaves about this share of the rows' energy.
_ROUNDING_ERROR = 1e-12


class HasModel(Protocol):
    """A trained module."""

    @property
    def model(self) -> Model: ...


@dataclass(frozen=True)
class SAEExport:
    """What ``export_sae`` wrote, and how much error SAELens's encoder adds."""

    n_latents: int
    """Latent i is atom i. With a signed coder, latent ``n_atoms + i`` is its negative."""
    max_active: int
    """The steps of SAELens's pursuit, and so the most latents that a row uses."""
    error_ratio: float
    """The squared error in SAELens, over that of the model's own coder."""
    is_measured: bool
    """Whether that was measured on the user's rows, or else estimated on synthetic ones."""
    unexplained_variance: float | None = None
    """The model's own on the user's rows."""
    sae_unexplained_variance: float | None = None
    """That in SAELens on the same rows."""

    def __str__(self) -> str:
        size = f"{self.n_latents:,} latents, of which a row uses at most {self.max_active}."
        if self.is_measured:
            return (
                f"{size} On the given rows, SAELens's encoder leaves "
                f"{self.sae_unexplained_variance:.3g} of the variance unexplained, which is "
                f"{self.error_ratio:.2f} times the model's {self.unexplained_variance:.3g}."
            )
        return (
            f"{size} On synthetic rows, SAELens's encoder leaves {self.error_ratio:.2f} times the "
            "model's squared error. That is a rough estimate: give rows as x to measure it."
        )


class _Sample(NamedTuple):
    """Rows on which the two encoders are compared, and how the model does on them."""

    rows: Tensor
    """Less the model's mean, as SAELens's pursuit gets them."""
    codes: Codes
    squared_error: float


def export_sae(
    model: Model | HasModel | ModelEstimator,
    folder: files.Location,
    x: UserInput = None,
    *,
    model_name: str | None = None,
    hook_name: str | None = None,
    metadata: Mapping[str, object] | None = None,
    overwrite: bool = False,
    verbose: bool = True,
) -> SAEExport:
    """Write ``cfg.json`` and ``sae_weights.safetensors``, for SAELens's ``SAE.load_from_disk``.

    SAELens codes by matching pursuit, which leaves more error than OMP does. Its decoder's rows
    are the atoms, at the common length that makes this error least, and ``b_dec`` is the mean.

    >>> from tempfile import TemporaryDirectory
    >>> import cdl_lightning as cdl
    >>> model = cdl.Model.of_layer(cdl.DictionaryLayer(8, 16, cdl.OMP(sparsity=2)))
    >>> with TemporaryDirectory() as folder:
    ...     export = cdl.export_sae(model, folder, verbose=False)
    >>> export.n_latents, export.max_active
    (32, 2)

    Args:
        model: A model, a trained module or a fitted estimator. Its preprocessing may subtract a
            mean, and may scale whole rows.
        folder: A path, or a URL that fsspec writes. Other files in it stay.
        x: Held-out rows of shape (..., features), in the input's units. A sample of them chooses
            the length, and measures the error. Without them, synthetic rows do.
        model_name: The network's name in TransformerLens, such as "distilgpt2".
        hook_name: Where its activations were taken, such as "blocks.3.hook_resid_pre".
        metadata: Further entries of SAELens's metadata, such as ``context_size``.
        overwrite: Whether an earlier export in the folder may be replaced.
        verbose: Whether to print the result.

    Returns:
        An ``SAEExport``, which has the sizes and the errors.
    """
    model = _model_of(model)
    dictionary = _dictionary_of_rows(model)
    mean = _mean_of(model.preprocessor)
    metadata = _plain({"model_name": model_name, "hook_name": hook_name, **(metadata or {})})
    _check_folder(folder, overwrite)

    sample = _synthetic_sample(dictionary) if x is None else _real_sample(model, x, mean)
    n_steps = _fixed_sparsity(dictionary.coder) or _mean_sparsity(sample.codes)
    decoder = best_decoder(_latent_directions(dictionary), sample.rows, n_steps)
    export = _compare(sample, decoder, n_steps, is_measured=x is not None)

    _write(folder, _config(export, len(mean), metadata), {"W_dec": decoder, "b_dec": mean.float()})
    if verbose:
        print(f"Wrote {folder}: {export}")
    return export


# What SAELens can express


def _model_of(source: object) -> Model:
    if isinstance(source, ModelEstimator):
        source._require_model()  # As for saving, this follows a change of components_.
        return source.model_
    model = getattr(source, "model", source)
    if not isinstance(model, Model):
        raise TypeError(
            f"expected a model, a module or an estimator, got a {type(source).__name__}; "
            "cdl.load opens a saved model, and cdl.Model.of_layer takes a layer"
        )
    return model


def _dictionary_of_rows(model: Model) -> Dictionary:
    if model.input_kind != "rows" or model.dictionary is None:
        raise ValueError(f"this model, trained for '{model.task}', has no dictionary of rows")
    refuse_complex("export_sae", model.dictionary.weight)
    return model.dictionary


def _mean_of(preprocessor: Preprocessor) -> Tensor:
    """What the steps subtract from a row. Beyond that, they may only change its length."""
    mean = torch.zeros(preprocessor.n_inputs, dtype=torch.float64)
    for position, step in enumerate(preprocessor.steps):
        if isinstance(step, Impute | UnitLength):  # The first leaves a whole row as it is.
            continue
        if not isinstance(step, Standardise) or position > 0:
            raise _not_expressible(type(step).__name__)
        if step.spread is not None and len(step.spread.unique()) > 1:
            raise _not_expressible("Standardise, with a scale for each column")
        if step.mean is not None:
            mean = step.mean.double()
    return mean


def _not_expressible(step_name: str) -> ValueError:
    return ValueError(
        f"SAELens cannot express this model's preprocessing ({step_name}); "
        "it can only subtract a mean, so train with OnlineKSVD or with task='reconstruct'"
    )


def _latent_directions(dictionary: Dictionary) -> Tensor:
    """The atoms; and then their negatives if values may be negative, as SAELens's may not."""
    atoms = dictionary.atoms.float()
    if getattr(dictionary.coder, "non_negative", False):
        return atoms
    return torch.cat([atoms, -atoms])


def _fixed_sparsity(coder: Coder) -> int | None:
    """The number of atoms in a code, if that does not depend on the row."""
    if isinstance(coder, MatchingPursuit):
        return coder.n_iter
    if isinstance(coder, ShortlistOMP | SimultaneousOMP):
        return coder.sparsity
    if isinstance(coder, OMP) and not coder.tolerance:
        return coder.sparsity
    return None


def _mean_sparsity(codes: Codes) -> int:
    return max(1, round(int(codes.values.count_nonzero()) / len(codes)))


# The error that it adds


def _synthetic_sample(dictionary: Dictionary) -> _Sample:
    if _fixed_sparsity(dictionary.coder) is None:
        raise ValueError(
            f"with {describe_coder(dictionary.coder)}, the number of atoms in a code depends on "
            "the row, and SAELens needs one number: give typical rows as x"
        )
    rows = synthetic_rows(dictionary.atoms, _MAX_MEASURED_ROWS)
    codes = dictionary.code(rows, None)
    residual = codes.residual(rows, None, dictionary.atoms)
    return _Sample(rows.float(), codes, float(residual.square().sum()))


def _real_sample(model: Model, x: UserInput, mean: Tensor) -> _Sample:
    raw = _drawn_rows(model, x)
    centred = raw - mean
    preprocessed, _ = model.preprocess(raw)
    codes = model.codebook.code(preprocessed, None)
    residual = codes.residual(preprocessed, None, model.codebook.atoms)
    # Preprocessing may have scaled a row, and its error counts in the input's units.
    scales = (centred.norm(dim=1) / preprocessed.norm(dim=1)).nan_to_num()
    return _Sample(centred.float(), codes, float((residual * scales[:, None]).square().sum()))


def _drawn_rows(model: Model, x: UserInput) -> Tensor:
    """A random sample of the rows in float64, the same on every call."""
    if isinstance(x, Mapping):
        raise ValueError("x must be rows, and not a batch: give x[attention_mask == 1]")
    if isinstance(x, Tensor | ndarray) and x.ndim > 2 and x.shape[-1:] == model.schema.shape:
        x = x.reshape(-1, x.shape[-1])
    rows = model.read(x).rows
    if len(rows) < 2:
        raise ValueError(f"x needs at least two rows to have a variance, got {len(rows)}")
    drawn = numpy_stream(0, "exported rows").permutation(len(rows))[:_MAX_MEASURED_ROWS]
    raw = as_tensor(rows[drawn], torch.float64)
    if not raw.isfinite().all():
        raise ValueError("x has missing or infinite entries, which SAELens cannot encode")
    return raw


def _compare(sample: _Sample, decoder: Tensor, n_steps: int, is_measured: bool) -> SAEExport:
    rows = sample.rows.double()
    residual = pursue(sample.rows, decoder, n_steps).residual(rows, None, decoder.double())
    sae_error = float(residual.square().sum())
    # Errors within rounding count as equal, also where the model fits the rows exactly.
    rounding = _ROUNDING_ERROR * float(rows.square().sum()) + sys.float_info.min
    error_ratio = (sae_error + rounding) / (sample.squared_error + rounding)
    export = SAEExport(len(decoder), n_steps, error_ratio, is_measured)
    if not is_measured:
        return export
    variance = float((rows - rows.mean(0)).square().sum()) + rounding
    return replace(
        export,
        unexplained_variance=sample.squared_error / variance,
        sae_unexplained_variance=sae_error / variance,
    )


# The files


def _check_folder(folder: files.Location, overwrite: bool) -> None:
    if files.is_file(folder):
        raise NotADirectoryError(f"{folder} is a file; name a folder")
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        path = files.join(folder, name)
        if files.is_file(path) and not overwrite:
            raise FileExistsError(f"{path} exists; choose another folder, or set overwrite=True")


def _plain(metadata: Json) -> Json:
    """The entries as JSON holds them, so that a bad one fails before the work."""
    try:
        return json.loads(to_json(metadata))
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise TypeError(f"metadata must hold numbers, text and lists, got {metadata}") from error


def _config(export: SAEExport, n_features: int, metadata: Json) -> Json:
    # TransformerLens keeps the heads of such a hook on an axis of their own.
    has_heads = str(metadata["hook_name"]).endswith("hook_z")
    return {
        "architecture": "matching_pursuit",
        "d_in": n_features,
        "d_sae": export.n_latents,
        "dtype": "float32",
        "device": "cpu",
        "apply_b_dec_to_input": True,
        "normalize_activations": "none",
        "reshape_activations": "hook_z" if has_heads else "none",
        "max_iterations": export.max_active,
        "residual_threshold": 0.0,
        "stop_on_duplicate_support": False,
        "metadata": {
            "sae_lens_version": _SAE_LENS_LAYOUT,
            "sae_lens_training_version": None,
            "cdl_lightning": asdict(export),
            **metadata,
        },
    }


def _write(folder: files.Location, config: Json, weights: Tensors) -> None:
    """Write both drafts before either takes its place, so that a failure changes neither file."""
    with (
        files.atomic(files.join(folder, CONFIG_FILE)) as config_draft,
        files.atomic(files.join(folder, WEIGHTS_FILE)) as weights_draft,
    ):
        config_draft.write_text(json.dumps(config, indent=2) + "\n", "utf-8")
        weights_draft.write_bytes(safetensors.torch.save(weights))
