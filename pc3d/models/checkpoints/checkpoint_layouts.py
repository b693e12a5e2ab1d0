"""The keys and tensor layouts under which three programs store a RandLA-Net."""

import re
from collections.abc import Mapping
from enum import IntEnum
from itertools import count

import torch
from torch import Tensor


class Implementation(IntEnum):
    """The program that saved a checkpoint. The value is an index into the rows of `_MODULE_NAMES`."""

    OPEN3D_ML = 0
    TSUNGHAN_WU = 1
    TORCH_POINTCLOUD = 2


_STAGE_PREFIXES = ("encoder.{}.", "dilated_res_blocks.{}.", "encoder.blocks.{}.")
_STAGE_MODULE_NAMES = {
    "narrow": ("mlp1", "mlp1", "mlp1.lins.0"),
    "encoding.first": ("lse1.mlp", "lfa.mlp1", "lfa.lse1.mlp.lins.0"),
    "encoding.second": ("lse2.mlp", "lfa.mlp2", "lfa.lse2.mlp.lins.0"),
    "first_pooling": ("pool1.score_fn.0", "lfa.att_pooling_1.fc", "lfa.att_pooling_1.fc"),
    "second_pooling": ("pool2.score_fn.0", "lfa.att_pooling_2.fc", "lfa.att_pooling_2.fc"),
    "first_pooling.unit": ("pool1.mlp", "lfa.att_pooling_1.mlp", "lfa.att_pooling_1.mlp.lins.0"),
    "second_pooling.unit": ("pool2.mlp", "lfa.att_pooling_2.mlp", "lfa.att_pooling_2.mlp.lins.0"),
    "widen": ("mlp2", "mlp2", "mlp2.lins.0"),
    "shortcut": ("shortcut", "shortcut", "shortcut.lins.0"),
}
# Maps a pc3d module to its name in each implementation; "{}" is the stage index.
_MODULE_NAMES: dict[str, tuple[str, ...]] = {
    "stem": ("fc0", "fc0", "stem.lins.0"),
    "bottleneck": ("mlp", "decoder_0", "aggr.lins.0"),
    "decoder.{}": ("decoder.{}", "decoder_blocks.{}", "decoder.fp_blocks.{}.mlp.lins.0"),
    "head.0": ("fc1.0", "fc1", "head.lins.0"),
    "head.1": ("fc1.1", "fc2", "head.lins.1"),
    "": ("fc1.3", "fc3", "head.lins.2"),
} | {
    f"encoder.{{}}.{module}": tuple(map(str.__add__, _STAGE_PREFIXES, names, strict=True))
    for module, names in _STAGE_MODULE_NAMES.items()
}


class SourceCheckpoint:
    """Another program's state dict, read by pc3d's keys.

    Attributes:
        widths: The width of each stage; empty if `state` is not a RandLA-Net.
        unread_keys: The keys of `state` that `get_tensor` has not returned yet.
    """

    def __init__(self, state: Mapping[str, Tensor]) -> None:
        self.state, self.unread_keys = state, set(state)
        if "encoder.0.lse1.mlp.conv.weight" in state:
            self.implementation = Implementation.OPEN3D_ML
        elif "stem.lins.0.weight" in state:
            self.implementation = Implementation.TORCH_POINTCLOUD
        else:
            self.implementation = Implementation.TSUNGHAN_WU
        self.widths: list[int] = []
        for stage in count():
            if (score_weight := self.get_tensor(f"encoder.{stage}.first_pooling.score_weight")) is None:
                break
            self.widths.append(len(score_weight))

    def get_tensor(self, key: str) -> Tensor | None:
        """Return the tensor for pc3d's state dict `key`, in pc3d's layout, or None."""
        source_key = next((name for name in self._list_candidate_keys(key) if name in self.state), None)
        if source_key is None:
            return None
        self.unread_keys.discard(source_key)
        if (tensor := self.state[source_key]).ndim < 2:
            return tensor
        is_decoder = key.startswith("decoder")
        if is_decoder and self.implementation == Implementation.OPEN3D_ML:  # a transposed convolution
            return tensor.flatten(1)
        if is_decoder and self.implementation == Implementation.TORCH_POINTCLOUD:
            # Its input is [coarse, skip], and pc3d's [skip, coarse]. The output is as wide as the skip.
            tensor = torch.roll(tensor, len(tensor), dims=1)
        return tensor.flatten(1).T

    def _list_candidate_keys(self, key: str) -> list[str]:
        module, norm, leaf = re.fullmatch(r"(.*?)\.?(norm\.)?([a-z_]+)", key).groups()  # type: ignore[union-attr]
        stage = 0
        if stage_match := re.match(r"(encoder|decoder)\.(\d+)", module):
            # The source's decoders are numbered from the coarsest level, and pc3d's from the finest.
            stage = int(stage_match[2]) if stage_match[1] == "encoder" else len(self.widths) - 1 - int(stage_match[2])
            module = module.replace(stage_match[0], f"{stage_match[1]}.{{}}")
        name = _MODULE_NAMES[module][self.implementation].format(stage)
        if not norm:
            prefixes = [f"{name}.conv", name]
        elif self.implementation == Implementation.TORCH_POINTCLOUD:
            prefixes = [name.replace(".lins.", ".norms.") + ".module"]
        else:
            prefixes = [f"{name}.batch_norm", f"{name}.bn.bn", *(["bn0"] if module == "stem" else [])]
        return [f"{prefix}.{leaf.removeprefix('class_').removeprefix('score_')}" for prefix in prefixes]
