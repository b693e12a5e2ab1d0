"""The registry of stereo networks, and their model files."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from pc3d.core import model_paths, serialization
from pc3d.core.errors import InputError
from pc3d.core.files import AnyPath
from pc3d.core.hub import HubFile
from pc3d.core.model_header import is_checkpoint
from pc3d.core.settings import Settings, Text
from pc3d.stereo.nets.architectures.gcnet import GcNet, GcNetConfig
from pc3d.stereo.nets.architectures.iresnet import IResNet, IResNetConfig
from pc3d.stereo.nets.architectures.lafnet import LafNet, LafNetConfig
from pc3d.stereo.nets.architectures.mcua import Mcua, McuaConfig
from pc3d.stereo.nets.architectures.pasmnet import PasmNet, PasmNetConfig
from pc3d.stereo.nets.architectures.passrnet import PassrNet, PassrNetConfig
from pc3d.stereo.nets.architectures.patch_networks import (
    Luo,
    LuoConfig,
    McCnnAccurate,
    McCnnAccurateConfig,
    McCnnFast,
    McCnnFastConfig,
)
from pc3d.stereo.nets.architectures.psmnet import PsmNet, PsmNetConfig
from pc3d.stereo.nets.architectures.selector import Selector, SelectorConfig
from pc3d.stereo.nets.architectures.stereonet import StereoNet, StereoNetConfig
from pc3d.stereo.nets.base import StereoNetwork

_MODEL_KIND = "stereo model"
_CHECKPOINT_LOADER = "pc3d.stereo.nets.checkpoint_import"  # imported on use, since it builds `StereoModel`s
NETWORKS: dict[str, Any] = {
    "mc-cnn-fast": McCnnFast,
    "mc-cnn-accurate": McCnnAccurate,
    "luo": Luo,
    "selector": Selector,
    "gc-net": GcNet,
    "psmnet": PsmNet,
    "mcua": Mcua,
    "stereonet": StereoNet,
    "iresnet": IResNet,
    "pasmnet": PasmNet,
    "passrnet": PassrNet,
    "laf-net": LafNet,
}
_RECIPE_NAMES = {*NETWORKS, "emcua"} - {"selector"}  # the network names that are also recipe names
AnyNetworkConfig = Annotated[
    McCnnFastConfig | McCnnAccurateConfig | LuoConfig | GcNetConfig | PsmNetConfig | McuaConfig
    | StereoNetConfig | IResNetConfig | PasmNetConfig | PassrNetConfig | LafNetConfig
    | SelectorConfig,
    Field(discriminator="name"),
]  # fmt: skip


class StereoScore(Settings):
    """A measured result: "D1", "photometric error", "AUC" or "PSNR"."""

    protocol: str
    measure: str
    value: float

    def __str__(self) -> str:
        return f"{self.measure} {self.value:{'.2%' if self.measure == 'D1' else '.4g'}}"

    @property
    def selection_score(self) -> float:
        """The value with its sign chosen so that higher is better."""
        return self.value if self.measure == "PSNR" else -self.value


class StereoModelMetadata(Settings):
    """The metadata of a stereo model file."""

    network: AnyNetworkConfig
    trained_on: Text = ""
    seen: tuple[str, ...] = ()  # fingerprints of the training pairs
    licence: Text = "unspecified"
    scores: tuple[StereoScore, ...] = ()

    def build_network(self) -> StereoNetwork:
        """Return an untrained network."""
        network: StereoNetwork = NETWORKS[self.network.name](self.network)
        return network


@dataclass(frozen=True, eq=False)
class StereoModel:
    """A stereo network and its metadata (`card`)."""

    card: StereoModelMetadata
    network: StereoNetwork

    @classmethod
    def load(cls, model: AnyPath, role: str | None = None) -> StereoModel:
        """Load a model. If `role` is set, the network must have it.

        Args:
            model: A name, an `hf://` address, a model file, a PSMNet checkpoint, or a run directory.
        """
        if model in _RECIPE_NAMES and not _has_weights(model):
            raise InputError(
                f"{model} comes with no weights; train it with `pc3d train {model} --data DIR -o "
                "RUN`, then give RUN/best.safetensors"
            )
        path = model_paths.resolve_model_path(model)
        if is_checkpoint(path):
            with serialization.report_unsupported_checkpoint(path, _MODEL_KIND):
                imported: StereoModel = import_module(_CHECKPOINT_LOADER).import_psmnet(path)
            return imported.check_role(role, model)
        raw_metadata, tensors = serialization.load_model_file(path, _MODEL_KIND)
        metadata = StereoModelMetadata.from_values(raw_metadata, path)
        network = serialization.restore_network(metadata.build_network, tensors, path)
        return cls(metadata, network).check_role(role, model)

    def check_role(self, role: str | None, name: object = "the model") -> StereoModel:
        if role not in (None, self.network.role):
            raise InputError(
                f"{name}: expected a stereo {role}, got a stereo {self.network.role} ({self.card.network.name}); "
                "give another model"
            )
        return self

    def save(self, path: AnyPath, half: bool = False) -> None:
        """Write a model file, with float16 weights if `half` is set."""
        raw_metadata = self.card.model_dump(mode="json")
        serialization.save_model_file(path, _MODEL_KIND, raw_metadata, self.network.state_dict(), half)


def is_model(model: AnyPath) -> bool:
    """Return whether `model` is an existing path, an `hf://` address, or the name of a model or a network."""
    return model in _RECIPE_NAMES or _has_weights(model) or HubFile.parse_address(model) is not None


def _has_weights(model: AnyPath) -> bool:
    return (
        model in model_paths.list_bundled_models()
        or Path(model).exists()
        or model in model_paths.list_installed_models()
    )


def build(name: str, **settings: Any) -> StereoNetwork:
    """Return an untrained network with the settings of its paper, overridden by `settings`."""
    name_settings = {"name": "mcua", "residual": True} if name == "emcua" else {"name": name}
    return StereoModelMetadata.from_values({"network": name_settings | settings}, name).build_network()
