"""Checkpoints in the layouts of other programs."""

import re

import torch
from safetensors.torch import save_file

from pc3d.models import RandLANet

_RENAMES = {
    r"^encoder": "encoder.blocks",
    r"narrow": "mlp1",
    r"widen": "mlp2",
    r"encoding\.first": "lfa.lse1.mlp",
    r"encoding\.second": "lfa.lse2.mlp",
    r"first_pooling": "lfa.att_pooling_1",
    r"second_pooling": "lfa.att_pooling_2",
    r"unit": "mlp",
    r"bottleneck": "aggr",
    r"^decoder\.(\d)": r"decoder.fp_blocks.\1.mlp",
    r"(?<!norm)\.(weight|bias)": r".lins.0.\1",
    r"\.norm\.": ".norms.0.module.",
    r"^head\.(\d)\.(\w+)\.0": r"head.\2.\1",
    r"score_": "fc.",
    r"class_": "head.lins.2.",
}


def to_torch_pointcloud_state(network):
    """Return the state dict of `network` with torch-pointcloud's keys and shapes."""
    state = {}
    for key, tensor in network.state_dict().items():
        if key.startswith("decoder"):
            key = f"decoder.{len(network.decoder) - 1 - int(key[8])}{key[9:]}"
            if tensor.ndim == 2:
                skip_width = tensor.shape[1]
                tensor = torch.cat([tensor[skip_width:], tensor[:skip_width]])
        for pattern, replacement in _RENAMES.items():
            key = re.sub(pattern, replacement, key)
        state[key] = tensor.T.contiguous() if tensor.ndim == 2 else tensor
    return state


def write_checkpoint(path, channel_count=3, class_count=19, extra_tensors=None):
    """Write a small network in torch-pointcloud's layout, and return it."""
    network = RandLANet(channel_count, class_count, widths=[4, 8], ratios=[4, 4]).eval()
    torch.nn.init.normal_(network.class_bias)
    path.parent.mkdir(exist_ok=True)
    save_file(to_torch_pointcloud_state(network) | (extra_tensors or {}), path)
    return network


def to_open3d_checkpoint(network):
    """Return a checkpoint with Open3D-ML's keys and shapes. tools/benchmarks/network.py uses a real one."""
    renames = {
        "narrow": "mlp1",
        "encoding.first": "lse1.mlp",
        "encoding.second": "lse2.mlp",
        "first_pooling.unit": "pool1.mlp",
        "second_pooling.unit": "pool2.mlp",
        "widen": "mlp2",
        "bottleneck": "mlp",
        "head": "fc1",
        ".weight": ".conv.weight",
        ".bias": ".conv.bias",
        ".norm.conv": ".norm",
        ".norm": ".batch_norm",
        "first_pooling.score_": "pool1.score_fn.0.",
        "second_pooling.score_": "pool2.score_fn.0.",
        "class_": "fc1.3.conv.",
        "stem.conv": "fc0",
        "stem.batch_norm": "bn0",
    }
    state = {}
    for key, tensor in network.state_dict().items():
        for pc3d_name, open3d_name in renames.items():
            key = key.replace(pc3d_name, open3d_name)
        if key.startswith("decoder"):
            key = f"decoder.{len(network.decoder) - 1 - int(key[8])}{key[9:]}"
        elif tensor.ndim == 2:
            tensor = tensor.T
        state[key] = tensor[..., None, None] if tensor.ndim == 2 and "conv" in key else tensor
    return {"epoch": 1, "model_state_dict": state}
