"""``cdl encode``: a saved model's sparse codes for the rows of a file."""

from argparse import Namespace
from functools import partial
from pathlib import Path

import numpy as np

from cdl_lightning.cli.new_rows import CELLS_PER_BLOCK, Answers, answer_lines, checked_blocks
from cdl_lightning.cli.tables import write_answers, write_sparse
from cdl_lightning.coders import GroupLasso, Lasso, MatchingPursuit, Threshold, sparsity_of
from cdl_lightning.dictionary.layer import DictionaryLayer
from cdl_lightning.model import storage
from cdl_lightning.model.heads import EventHead
from cdl_lightning.model.model import Model
from cdl_lightning.reading import Block


def encode(options: Namespace) -> None:
    """Write the codes as a SciPy matrix, as a column for each atom, or as (atom, value) pairs."""
    model = load_model_of_codes(options.model)
    if options.out and options.out.suffix.lower() == ".npz":
        if options.keep or options.dense:
            raise ValueError("--keep and --dense need a table, and .npz holds only sparse codes")
        blocks = checked_blocks(model, options, max_rows=CELLS_PER_BLOCK)
        write_sparse(options.out, (model.encode(block) for block in blocks))
        return

    layer = model.layer
    if options.dense:
        answer = partial(_dense_columns, model)
        cells_per_row = layer.n_atoms
    else:
        n_slots = _most_atoms_in_a_code(layer)
        answer = partial(_compact_columns, model, n_slots)
        cells_per_row = 2 * n_slots
    write_answers(options.out, answer_lines(model, options, answer, cells_per_row))


def load_model_of_codes(path: Path) -> Model:
    """The saved model, unless it finds events, and so gives no codes of rows."""
    model = storage.load(path)
    if isinstance(model.head, EventHead):
        raise ValueError(
            f"{path} holds repeated patterns: cdl predict writes their events, and the run's "
            "report shows them"
        )
    if model.schema.is_complex:
        raise ValueError(f"{path} has complex atoms: use cdl.load(path).encode(x) in Python")
    return model


def _most_atoms_in_a_code(layer: DictionaryLayer) -> int:
    """A bound that holds for any row, since the header is written before most rows are coded."""
    if isinstance(layer.coder, MatchingPursuit):
        return layer.coder.n_iter
    has_l2 = isinstance(layer.coder, Lasso) and layer.coder.l2
    if has_l2 or isinstance(layer.coder, GroupLasso | Threshold):  # Their atoms may be dependent.
        return layer.n_atoms
    return sparsity_of(layer.coder) or min(layer.n_atoms, layer.n_features)


def _dense_columns(model: Model, block: Block) -> Answers:
    """The columns atom_0, atom_1 and so on, each with one atom's coefficients."""
    codes = model.encode(block).to_dense().numpy()
    return {f"atom_{atom}": coefficients for atom, coefficients in enumerate(codes.T)}


def _compact_columns(model: Model, n_slots: int, block: Block) -> Answers:
    """The columns atom_1, value_1, atom_2, value_2 and so on. A spare slot's cells are NaN."""
    codes = model.encode(block)
    padding = ((0, 0), (0, n_slots - codes.values.shape[1]))
    atom_indices = np.pad(codes.indices.numpy(), padding)
    values = np.pad(codes.values.numpy(), padding)

    columns: Answers = {}
    for slot in range(n_slots):
        is_used = values[:, slot] != 0
        columns[f"atom_{slot + 1}"] = np.where(is_used, atom_indices[:, slot], np.nan)
        columns[f"value_{slot + 1}"] = np.where(is_used, values[:, slot], np.nan)
    return columns
