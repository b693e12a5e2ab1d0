"""Corrupt or oversized YAML, recipes, model files, run states and checkpoints."""

import copy
import io
import json
import random
import zipfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from pc3d import InputError
from pc3d.core import serialization
from pc3d.core.yaml_loading import load_yaml
from pc3d.models import Model, import_checkpoint
from pc3d.stereo.nets import NETWORKS, StereoModel
from pc3d.stereo.nets.model import StereoModelMetadata
from pc3d.training import Recipe
from pc3d.training.optimizer import build_optimizer
from pc3d.training.run import RunDirectory, TrainingState

FIXTURES = Path(__file__).parents[1] / "fixtures"
ALIAS_BOMB = "a0: &a0 [1]\n" + "".join(f"a{depth + 1}: &a{depth + 1} [{f'*a{depth},' * 9}]\n" for depth in range(10))
ALIAS_CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(50))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (ALIAS_BOMB, "aliases expand"),
        (ALIAS_CHAIN, "nesting exceeds"),
        ("[" * 100, "nesting exceeds"),
        ("&a [*a]", "its own parent"),
        ("a: 2024-13-45", "line 1 .invalid timestamp"),
        ("a: !!bool maybe", "invalid bool"),
        ("a: 0x" + "f" * 500, "64 digits"),
        (r'"\UFFFFFFFF"', "not valid YAML"),
        ("#" * 1_000_001, "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_yaml_over_a_limit_is_rejected(text, cause):
    with pytest.raises(InputError, match=f"^a.yaml: .*{cause}"):
        load_yaml(text, "a.yaml")


def test_yaml_keeps_aliases_and_scopes_constructors():
    text = "a: &a {b: 1}\nc: {<<: *a, d: !twice 2}"
    constructors = {"!twice": lambda loader, node: 2 * int(node.value)}
    assert load_yaml(text, "", constructors)["c"] == {"b": 1, "d": 4}
    with pytest.raises(InputError, match="!twice"):
        load_yaml(text, "")


def iterate_numeric_paths(value, path=()):
    if isinstance(value, dict):
        for key, child in value.items():
            yield from iterate_numeric_paths(child, (*path, key))
    elif isinstance(value, list | tuple) and value:
        yield from iterate_numeric_paths(value[0], (*path, 0))
    elif type(value) in (int, float):
        yield path


def replace_value(values, path, replacement):
    parent = values = copy.deepcopy(values)
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = replacement
    return values


@pytest.mark.parametrize("name", ["lidar-street", "stereonet:own"])
def test_every_recipe_number_is_bounded(name):
    recipe = Recipe.load(name)
    values = recipe.model_dump(mode="json", exclude={"data": {"most_held"}})
    for path in iterate_numeric_paths(values):
        for number in (10**40, -(10**40), float("nan")):
            with pytest.raises(InputError):
                type(recipe).from_values(replace_value(values, path, number), name)


@pytest.mark.parametrize("name", NETWORKS)
def test_every_stereo_network_number_is_bounded(name):
    values = StereoModelMetadata.from_values({"network": {"name": name}}, name).model_dump(mode="json")
    for path in iterate_numeric_paths(values):
        with pytest.raises(InputError):
            StereoModelMetadata.from_values(replace_value(values, path, 10**8), name)


def test_network_larger_than_its_weights_is_rejected(tmp_path):
    description = {"network": {"name": "psmnet", "width": 4096}}  # 340 GB of parameters
    serialization.save_model_file(tmp_path / "m", "stereo model", description, {"a": torch.zeros(1)})
    with pytest.raises(InputError, match="state dict mismatch: 1 weights stored"):
        StereoModel.load(tmp_path / "m")


@pytest.mark.parametrize(
    ("path", "value", "cause"),
    [
        (("architecture", "widths", 0), 2**20, "widths"),
        (("architecture", "neighbours"), 10**9, "neighbours"),
        (("classes", 0, "colour", 0), 256, "0-255"),
        (("classes", 0, "codes"), {"own": [2**70]}, "32 bits"),
        (("classes", 0, "name"), "\udce9", "surrogate"),
        (("version",), float("inf"), "not a pc3d"),
    ],
    ids=ascii,
)
def test_invalid_model_metadata_is_rejected(tmp_path, path, value, cause):
    description, tensors = serialization.load_model_file(FIXTURES / "model-v1.safetensors", "segmentation model")
    description = replace_value(description, path, value)
    serialization.save_model_file(tmp_path / "m", "segmentation model", description, tensors)
    with pytest.raises(InputError, match=cause):
        Model.load(tmp_path / "m")


def test_nested_metadata_and_unsupported_dtype_are_rejected(tmp_path):
    save_file({"a": torch.zeros(1)}, tmp_path / "m", {"pc3d": "[" * 10**6})
    with pytest.raises(InputError, match="not a pc3d"):
        Model.load(tmp_path / "m")
    metadata = {"pc3d": json.dumps({"version": 1, "kind": "segmentation model"})}
    save_file({"a": torch.zeros(1, dtype=torch.float8_e5m2)}, tmp_path / "m", metadata)
    with pytest.raises(InputError, match="float8"):
        Model.load(tmp_path / "m")


@pytest.mark.parametrize("optimizer_name", ["muon", "adam", "sgd", "rmsprop", "adagrad"])
def test_run_state_is_validated(tmp_path, optimizer_name):
    network, run = torch.nn.Linear(8, 8), RunDirectory(tmp_path)
    optimizer = build_optimizer(network, optimizer_name, 0)
    network(torch.ones(8)).sum().backward()
    optimizer.step()
    run.save_state(TrainingState("digest", step=1), network, optimizer)
    assert run.restore_state("digest", network, optimizer) == TrainingState("digest", step=1)
    description, tensors = serialization.load_model_file(run.state_path, "training state")
    name = next(name for name in tensors if name.startswith("optimizer.1."))
    for corrupt_description, corrupt_tensors in [
        ({}, tensors),
        (description | {"step": -1}, tensors),
        (description | {"progress": "half"}, tensors),
        (description, tensors | {name: torch.zeros(3)}),
        (description, tensors | {"optimizer.1.unknown": torch.zeros(8)}),
        (description, tensors | {"unknown": torch.zeros(8)}),
    ]:
        serialization.save_model_file(run.state_path, "training state", corrupt_description, corrupt_tensors)
        with pytest.raises(InputError, match=r"state\.safetensors"):
            run.restore_state("digest", network, optimizer)


def test_checkpoint_with_oversized_tensor_is_rejected(tmp_path):
    torch.save({"a": torch.zeros(1).expand(10**6, 10**6)}, tmp_path / "view.pth")
    with pytest.raises(InputError, match="far more than the file holds"):
        import_checkpoint(tmp_path / "view.pth")
    torch.save({"a": torch.zeros(10**6)}, stream := io.BytesIO())
    with zipfile.ZipFile(stream) as source, zipfile.ZipFile(tmp_path / "zip.pth", "w", zipfile.ZIP_DEFLATED) as target:
        for name in source.namelist():
            target.writestr(name, source.read(name))
    with pytest.raises(InputError, match="not a torch checkpoint"):
        import_checkpoint(tmp_path / "zip.pth")


def test_mutated_files_load_or_raise_input_error(tmp_path):
    torch.save({"a": torch.ones(2)}, checkpoint := io.BytesIO(), _use_new_zipfile_serialization=False)
    generator, rejected_count = random.Random(0), 0
    for load, content in [
        (Model.load, (FIXTURES / "model-v1.safetensors").read_bytes()),
        (Recipe.load, (FIXTURES / "run-v1/recipe.yaml").read_bytes()),
        (serialization.read_checkpoint, checkpoint.getvalue()),
    ]:
        for _ in range(60):
            mutated = bytearray(content)
            mutated[generator.randrange(min(len(content), 2000))] = generator.choice(b"09-[{*&!\xff")
            (tmp_path / "mutated").write_bytes(mutated)
            rejected_count += 1
            with suppress(InputError):
                load(tmp_path / "mutated")
                rejected_count -= 1
    assert rejected_count > 90
