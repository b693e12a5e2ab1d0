import numpy as np
import onnxruntime
import pytest
import torch

import pc3d
from pc3d import ops
from pc3d.models import Model, onnx_inputs


def test_onnx_logits_match_torch_at_any_point_count(command, scene, tmp_path):
    assert command("export", "lidar-street", "-o", tmp_path / "a.onnx").status == 0
    session, model = onnxruntime.InferenceSession(tmp_path / "a.onnx"), Model.load("lidar-street")
    assert all(isinstance(graph_input.shape[0], str) for graph_input in session.get_inputs())
    assert b"site-packages" not in (tmp_path / "a.onnx").read_bytes()
    for cloud in (scene.scan[::5], scene.scan[:700], scene.scan[:1]):
        inputs, voxel_indices = onnx_inputs(model, cloud)
        (logits,) = session.run(None, inputs)
        features, *level_tensors = map(torch.from_numpy, inputs.values())
        levels = tuple(ops.PyramidLevel(*level_tensors[start : start + 4]) for start in range(0, len(level_tensors), 4))
        with torch.no_grad():
            pyramid = ops.Pyramid(torch.arange(len(features)), levels)
            np.testing.assert_allclose(logits, model.network(level_tensors[0], features, pyramid), atol=2e-4)
        labels = pc3d.Segmenter(model, "cpu")(cloud, force=True).labels
        assert np.mean(logits.argmax(axis=1)[voxel_indices] == labels) > 0.999


@pytest.mark.parametrize(
    ("model", "name", "message"),
    [("accurate", "a.onnx", "not a segmentation model"), ("lidar-street", "a.pt", "use the extension .onnx")],
)
def test_export_rejects_invalid_model_or_extension(command, tmp_path, model, name, message):
    assert message in command("export", model, "-o", tmp_path / name).errors[0]
