"""Models by name, address, checkpoint and run directory. Downloads go to a stand-in hub on loopback."""

import json
import re
import shutil
import socket
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch

import pc3d
from pc3d import InputError
from pc3d.cli.commands.info import run_info
from pc3d.core.download_progress import download_progress
from pc3d.core.hub import HubFile
from pc3d.core.model_paths import resolve_model_path
from pc3d.evaluation import evaluate
from pc3d.models import Model, RandLANet, list_models
from pc3d.models.checkpoints import checkpoint_import
from pc3d.models.checkpoints.published_settings import BENCHMARKS
from pc3d.models.registry import PRETRAINED_MODELS
from pc3d.stereo.matcher import find_matcher
from pc3d.stereo.nets import StereoModel
from tests.helpers import datasets as dataset_files
from tests.helpers.checkpoints import to_open3d_checkpoint, write_checkpoint
from tests.helpers.hub import serve_hub, set_hub_endpoint

FIXTURES = Path(__file__).parents[1] / "fixtures"
MODEL_PATH = FIXTURES / "model-v1.safetensors"
NAME = "randlanet-semantickitti"
SOURCE = PRETRAINED_MODELS[NAME].source
SOURCE_KEY = SOURCE.repository, SOURCE.revision, SOURCE.file_name


@pytest.fixture(scope="module")
def checkpoint():
    """A small SemanticKITTI network, as another program's state dict and as the bytes of a safetensors file."""
    network = RandLANet(3, 19, widths=[16], ratios=[4])
    state = {key: tensor.contiguous() for key, tensor in to_open3d_checkpoint(network)["model_state_dict"].items()}
    return SimpleNamespace(network=network, state=state, file_bytes=safetensors.torch.save(state))


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("PC3D_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    return tmp_path / "cache"


@pytest.fixture(autouse=True)
def hub(monkeypatch, checkpoint):
    with serve_hub(monkeypatch) as server:
        server.files[SOURCE_KEY] = checkpoint.file_bytes
        server.files["someone/model", "main", "model.safetensors"] = MODEL_PATH.read_bytes()
        yield server


@pytest.fixture
def conversions(monkeypatch):
    """The arguments of each call of `import_checkpoint`."""
    calls, import_checkpoint = [], checkpoint_import.import_checkpoint

    def record_conversion(*args):
        calls.append(args)
        return import_checkpoint(*args)

    monkeypatch.setattr(checkpoint_import, "import_checkpoint", record_conversion)
    return calls


def assert_equal_weights(network, expected_network):
    state, expected_state = network.state_dict(), expected_network.state_dict()
    assert state.keys() == expected_state.keys()
    assert all(torch.equal(state[key], expected_state[key]) for key in state)


def write_suggested_file(message, file_bytes):
    path = Path(re.fullmatch(r".* as (/.*\.safetensors)", message)[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(file_bytes)


def test_pretrained_model_is_downloaded_and_converted_once(hub, checkpoint, conversions):
    progress_calls = []
    with download_progress.set(lambda: nullcontext(lambda *args: progress_calls.append(args))):
        downloaded = Model.load(NAME)
    assert {path for _, path in hub.requests} == {f"/{SOURCE.repository}/resolve/{SOURCE.revision}/model.safetensors"}
    assert progress_calls[-1][1:] == (len(checkpoint.file_bytes),) * 2

    hub.requests.clear()
    cached = Model.load(NAME)
    assert (hub.requests, len(conversions)) == ([], 1)
    assert cached.card == downloaded.card
    assert (cached.card.scores[0].miou, cached.card.licence) == (0.5539, PRETRAINED_MODELS[NAME].licence)
    assert_equal_weights(cached.network, checkpoint.network)


def test_new_converter_or_corrupt_cache_converts_again(hub, cache_directory, conversions, monkeypatch):
    Model.load(NAME)
    (converted_path,) = (cache_directory / "converted").iterdir()
    converted_path.write_bytes(converted_path.read_bytes()[:-9])
    Model.load(NAME)
    monkeypatch.setattr(checkpoint_import, "CONVERTER_VERSION", checkpoint_import.CONVERTER_VERSION + 1)
    Model.load(NAME)
    Model.load(NAME)
    assert (len(conversions), hub.count_downloads()) == (3, 1)


def test_unwritable_cache_directory_is_no_error(hub, cache_directory, conversions):
    cache_directory.touch()  # unlike permissions, this also stops root
    assert Model.load(NAME).card == Model.load(NAME).card
    assert (len(conversions), hub.count_downloads()) == (1, 1)


def test_concurrent_processes_share_one_download_without_torch(hub, checkpoint):
    code = (
        "import sys; from pc3d.models import list_models, registry; list_models(); "
        "assert 'huggingface_hub' not in sys.modules; "
        f"print(registry.PRETRAINED_MODELS[{NAME!r}].fetch_file()); assert 'torch' not in sys.modules"
    )
    processes = [subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE, text=True) for _ in range(2)]
    (path,) = {process.communicate()[0].strip() for process in processes}
    assert [process.returncode for process in processes] == [0, 0]
    assert (Path(path).read_bytes(), hub.count_downloads()) == (checkpoint.file_bytes, 1)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("unreachable", "no connection"),
        ("offline", "HF_HUB_OFFLINE"),
        ("forbidden", "HTTP 403"),
        ("truncated", "truncated transfer"),
        ("corrupt", "SHA-256 mismatch"),
        ("html", "not a safetensors file"),
    ],
)
def test_failed_download_names_a_path_that_works(failure, cause, hub, checkpoint, command, monkeypatch, tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        match failure:
            case "unreachable":
                set_hub_endpoint(monkeypatch, f"http://127.0.0.1:{non_listening_socket.getsockname()[1]}")
            case "offline":
                monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
            case "forbidden":
                hub.error_status = 403
            case "truncated":
                hub.corrupt_body = lambda body: body[:-100]
                monkeypatch.setattr("huggingface_hub.file_download.time", SimpleNamespace(sleep=lambda seconds: None))
            case "corrupt":
                hub.corrupt_body = lambda body: body[:-1] + bytes([body[-1] ^ 1])
            case "html":
                hub.files[SOURCE_KEY] = b"<html>Log in</html>"
        result = command("info", NAME)
        (message,) = result.errors
        assert result.status == 1 and cause in message and f"/resolve/{SOURCE.revision}/model.safetensors" in message
        assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.suffix != ".lock"]

        write_suggested_file(message, checkpoint.file_bytes)
        hub.requests.clear()
        assert "mIoU 55.4" in command("info", NAME).out
        assert not hub.requests


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("randlanet-dales-v1.2", "no such model.*lidar-street.*randlanet-s3dis"),
        ("hf://someone/missing", "no such repository"),
        ("hf://someone/model@v9", "no such revision"),
        ("hf://someone/model/other.safetensors", "no such file"),
    ],
)
def test_unknown_model_names_a_path_that_works(model, cause, hub, command):
    with pytest.raises(InputError, match=cause) as error_info:
        Model.load(model)
    assert bool(hub.requests) == model.startswith("hf:")
    write_suggested_file(str(error_info.value), MODEL_PATH.read_bytes())
    hub.requests.clear()
    assert Model.load(model).card == Model.load(MODEL_PATH).card
    assert command("info", model).out.split()[:3] == ["segmentation", "model", model]
    assert not hub.requests


@pytest.mark.parametrize(
    ("suffix", "revision", "file_names"),
    [
        ("", "main", ["model.safetensors", "other.safetensors"]),
        ("@v1.0", "v1.0", ["street.safetensors", "README.md"]),
        ("", "main", ["best.safetensors", "last.safetensors", "state.safetensors"]),
        ("@refs/pr/2/runs/a.safetensors", "refs/pr/2", ["runs/a.safetensors", "model.safetensors"]),
        ("/resolve/v2/a.safetensors", "v2", ["a.safetensors"]),
    ],
)
def test_address_selects_revision_and_file(suffix, revision, file_names, hub):
    hub.files |= {("owner/repository", revision, name): b"another file" for name in file_names}
    hub.files["owner/repository", revision, file_names[0]] = MODEL_PATH.read_bytes()
    assert Model.load(f"hf://owner/repository{suffix}").card == Model.load(MODEL_PATH).card
    hub.requests.clear()
    Model.load(f"hf://owner/repository{suffix}")
    assert not hub.requests


def test_repository_with_several_models_requires_file_name(hub):
    hub.files |= {("owner/repository", "main", f"{name}.safetensors"): b"" for name in "ab"}
    with pytest.raises(InputError, match=r"2 models.*hf://owner/repository@main/a\.safetensors"):
        Model.load("hf://owner/repository")


@pytest.mark.parametrize("address", ["hf://owner", "hf://a/b@", "hf://a/b/../c.safetensors", "hf://a/b/weights.pth"])
def test_invalid_address_is_rejected_without_request(address, hub):
    with pytest.raises(InputError, match=r"invalid address|only \.safetensors files"):
        Model.load(address)
    assert not hub.requests


def test_downloaded_torch_file_is_never_loaded(hub, checkpoint, tmp_path):
    torch.save(checkpoint.state, tmp_path / "c.pth")
    hub.files["someone/model", "main", "model.safetensors"] = (tmp_path / "c.pth").read_bytes()
    with pytest.raises(InputError, match="not a safetensors file"):
        Model.load("hf://someone/model")


def test_very_long_timeout_does_not_overflow(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert HubFile("someone/model").fetch_file().read_bytes() == MODEL_PATH.read_bytes()


def test_truncated_cached_file_is_downloaded_again(hub):
    path = HubFile("someone/model").fetch_file()
    path.write_bytes(path.read_bytes()[:-9])
    Model.load("hf://someone/model")
    assert hub.count_downloads() == 2


def test_stereo_matcher_loads_from_address(hub):
    hub.files["owner/stereo", "main", "model.safetensors"] = resolve_model_path("accurate").read_bytes()
    assert find_matcher("hf://owner/stereo").model.card == StereoModel.load("accurate").card


def test_checkpoint_loads_directly(hub, checkpoint, tmp_path, cache_directory, command):
    torch.save({"model_state_dict": checkpoint.state}, tmp_path / "c.tar")
    (tmp_path / "c.safetensors").write_bytes(checkpoint.file_bytes)
    for name in ("c.tar", "c.safetensors"):
        assert_equal_weights(pc3d.Segmenter.load(tmp_path / name, "cpu").network, checkpoint.network)
    assert "traffic-sign" in command("info", tmp_path / "c.tar").out
    with pytest.raises(InputError, match=r"c\.tar: not a pc3d stereo model.*PSMNet"):
        StereoModel.load(tmp_path / "c.tar")
    assert not hub.requests and not cache_directory.exists()


def test_unreadable_legacy_checkpoint_error_names_its_format(tmp_path):
    torch.save({"arguments": SimpleNamespace()}, tmp_path / "c.pth", _use_new_zipfile_serialization=False)
    with pytest.raises(InputError, match=r"c\.pth: .*format before 1\.6"):
        Model.load(tmp_path / "c.pth")


@pytest.mark.parametrize(
    ("model_class", "best_path", "last_path"),
    [
        (Model, MODEL_PATH, resolve_model_path("lidar-aerial")),
        (StereoModel, resolve_model_path("laf-net"), FIXTURES / "stereo-run-v1" / "last.safetensors"),
    ],
)
def test_run_directory_loads_best_model(model_class, best_path, last_path, tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    Path("psmnet").mkdir()  # also the name of a recipe
    with pytest.raises(InputError, match=r"psmnet: this directory has no best\.safetensors"):
        model_class.load("psmnet")
    shutil.copy(last_path, "psmnet/last.safetensors")
    assert model_class.load("psmnet").card == model_class.load(last_path).card
    shutil.copy(best_path, "psmnet/best.safetensors")
    assert model_class.load("psmnet").card == model_class.load(best_path).card
    assert command("info", "psmnet").status == 0


def test_models_command_lists_every_model(hub, checkpoint, cache_directory, command):
    (cache_directory / "models").mkdir(parents=True)
    shutil.copy(MODEL_PATH, cache_directory / "models" / "own.safetensors")
    (cache_directory / "models" / "broken.safetensors").write_bytes(b"invalid")
    rows = {row["name"]: row for row in json.loads(command("models", "--json").out)}
    assert [name for name, row in rows.items() if not row["on_disk"]] == list(PRETRAINED_MODELS)
    card = Model.load("lidar-street").card
    assert (rows["lidar-street"]["class_count"], rows["lidar-street"]["licence"]) == (19, card.licence)
    assert rows["lidar-street"]["scores"][0]["metrics"]["mIoU"] == card.scores[0].miou
    assert [rows[name]["kind"] for name in ("accurate", "own", "broken")] == [
        "stereo model",
        "segmentation model",
        None,
    ]
    assert not hub.requests

    Model.load(NAME)
    assert {model.name: model.size_bytes for model in list_models()}[NAME] == len(checkpoint.file_bytes)
    table = command("models").out
    assert re.search(rf"{NAME} +19 +\S+ MB +yes +mIoU 55.4% +semantickitti +MIT", table)
    assert re.search(r"randlanet-s3dis +13 +~20 MB +no ", table)
    assert re.search(r"accurate +stereo +\S+ MB +bundled +D1 ", table)


@pytest.mark.parametrize("entry", PRETRAINED_MODELS.values(), ids=lambda entry: entry.name)
def test_pretrained_model_gets_settings_of_its_dataset(entry, hub, tmp_path):
    write_checkpoint(tmp_path / "source.safetensors", class_count=entry.class_count)
    source_key = entry.source.repository, entry.source.revision, entry.source.file_name
    hub.files[source_key] = (tmp_path / "source.safetensors").read_bytes()
    card, benchmark = Model.load(entry.name).card, BENCHMARKS[entry.name.removeprefix("randlanet-")]
    assert (card.class_set.names, card.preprocessing.centre) == (benchmark.classes.names, benchmark.centre)
    assert Model.load(entry.name).card == card
    assert re.fullmatch("[0-9a-f]{40}", entry.source.revision)


def test_listing_describes_the_file_installed_under_a_published_name(cache_directory):
    (cache_directory / "models").mkdir(parents=True)
    shutil.copy(MODEL_PATH, cache_directory / "models" / f"{NAME}.safetensors")
    (cache_directory / "models" / "randlanet-s3dis.safetensors").write_bytes(MODEL_PATH.read_bytes()[:-10])
    models = {model.name: model for model in list_models()}
    assert (models[NAME].origin, models[NAME].trained_on) == ("installed", Model.load(NAME).card.trained_on)
    assert (models["randlanet-s3dis"].kind, models["randlanet-s3dis"].scores) == (None, ())


def test_info_names_the_missing_model_of_a_run(tmp_path):
    with pytest.raises(InputError, match=r"has no best\.safetensors"):
        run_info([tmp_path])


def test_report_counts_the_training_clouds_of_a_published_model(tmp_path):
    root = dataset_files.write_semantickitti(tmp_path / "kitti", (0, 8), frames=1)
    assert "(2 clouds, 1 of them in the model's training data)" in (
        evaluate("semantickitti", root, model=NAME, split="00,08").protocol
    )
    entry = PRETRAINED_MODELS["randlanet-s3dis"]
    assert entry.is_trained_on("s3dis", "Area_5/office_1")
    assert not entry.is_trained_on("s3dis", "Area_3/office_1")
    assert not entry.is_trained_on("folder", "office_1.ply")
    entry = PRETRAINED_MODELS["randlanet-semantic3d"]
    assert [entry.is_trained_on("semantic3d", name) for name in ("bildstein1", "bildstein3")] == [False, True]
