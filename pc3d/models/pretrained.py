"""Loading of other programs' checkpoints as models: by path, or by registry name through a cached conversion."""

import hashlib
from contextlib import suppress
from pathlib import Path

from pc3d.core.errors import InputError, OutputError
from pc3d.core.files import get_file_signature
from pc3d.core.model_cache import find_cached_file, get_writable_cache_path
from pc3d.core.model_header import SUFFIX, is_checkpoint
from pc3d.core.serialization import report_unsupported_checkpoint
from pc3d.models.checkpoints import checkpoint_import
from pc3d.models.model import Model, ModelMetadata
from pc3d.models.registry import PretrainedModel


def load_checkpoint(path: Path) -> Model:
    """Convert a checkpoint that was passed as a model."""
    with report_unsupported_checkpoint(path, "segmentation model"):
        return checkpoint_import.import_checkpoint(path)


def load_pretrained_model(entry: PretrainedModel) -> Model:
    """Return the cached conversion of `entry`. Download and convert its checkpoint if necessary."""
    source_path = entry.fetch_file()
    if not is_checkpoint(source_path):  # installed by the user, and already converted or invalid
        return Model.load(source_path)
    key = entry, get_file_signature(source_path), checkpoint_import.CONVERTER_VERSION
    relative_path = Path("converted", f"{entry.name}-{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}{SUFFIX}")
    if converted_path := find_cached_file(relative_path):
        with suppress(InputError):  # a corrupt file is a cache miss
            return Model.load(converted_path)
    imported = checkpoint_import.import_checkpoint(source_path, entry.dataset)
    card = ModelMetadata.from_values(imported.card.model_dump(mode="json") | entry.get_metadata(), source_path)
    model = Model(card, imported.network)
    with suppress(OutputError):  # on a full disk, the next load converts again
        model.save(get_writable_cache_path(relative_path))
    return model
