"""Opening a saved model or index."""

from typing import Any

from torch import nn

from cdl_lightning.base.files import Location
from cdl_lightning.coders import Coder
from cdl_lightning.model import storage
from cdl_lightning.model.tensor_file import INDEX


def load(path: Location, coder: Coder | None = None, encoder: nn.Module | None = None) -> Any:
    """The ``Model`` in a model file, a run folder or a checkpoint; or a ``SparseIndex``.

    The result is typed ``Any``, since a union would make every caller narrow it before any use.

    >>> from tempfile import TemporaryDirectory
    >>> import cdl_lightning as cdl
    >>> model = cdl.Model.of_layer(cdl.DictionaryLayer(n_features=4, n_atoms=6))
    >>> with TemporaryDirectory() as folder:
    ...     cdl.save(model, f"{folder}/model.safetensors")
    ...     cdl.load(folder)
    Model(task='features', n_atoms=6)

    Args:
        path: A path, or a URL that fsspec reads.
        coder: Replaces the saved coder. A model trained with a coder of your own needs it.
        encoder: A network like the one that the model was trained with. The model keeps a copy
            that has the saved weights, and ``model.encoder`` gives them back.
    """
    if not INDEX.is_format_of(path):
        return storage.load(path, coder, encoder)
    if coder is not None:
        raise ValueError(f"{path} is an index, which takes no coder")

    from cdl_lightning.search.index import SparseIndex

    return SparseIndex.load(path, encoder)
