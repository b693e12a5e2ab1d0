"""Networks, what turns a cloud into their input, and the stored model that joins the two."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pc3d.models.checkpoints.checkpoint_import import import_checkpoint
    from pc3d.models.checkpoints.onnx_export import export_onnx, onnx_inputs
    from pc3d.models.config import Architecture, Preprocessing
    from pc3d.models.model import Model, ModelMetadata
    from pc3d.models.randlanet import RandLANet
    from pc3d.models.registry import list_models

# Names are imported on first use, so that `list_models` does not import torch.
_EXPORTS = {
    "checkpoints.checkpoint_import": ("import_checkpoint",),
    "checkpoints.onnx_export": ("export_onnx", "onnx_inputs"),
    "config": ("Architecture", "Preprocessing"),
    "model": ("Model", "ModelMetadata"),
    "randlanet": ("RandLANet",),
    "registry": ("list_models",),
}
_MODULE_BY_NAME = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [
    "Architecture",
    "Model",
    "ModelMetadata",
    "Preprocessing",
    "RandLANet",
    "export_onnx",
    "import_checkpoint",
    "list_models",
    "onnx_inputs",
]


def __getattr__(name: str) -> Any:
    if name in _MODULE_BY_NAME:
        return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
    if name.isidentifier() and find_spec(f"{__name__}.{name}"):
        return import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return list(__all__)
