"""Data sets from outside the package."""

import pickle
import sys
from dataclasses import replace

import cloudpickle
import pytest

import pc3d
from pc3d import datasets
from pc3d.training import Recipe, train
from pc3d.training.segmentation import cache
from tests.helpers import benchmark_layouts as layouts


@pytest.fixture(autouse=True)
def empty_registry(monkeypatch):
    monkeypatch.setattr(datasets, "_registered_datasets", {})


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    def install(source):
        (metadata := tmp_path / "quarry_data-1.dist-info").mkdir()
        (metadata / "METADATA").write_text("Name: quarry-data\nVersion: 1\n")
        (metadata / "entry_points.txt").write_text("[pc3d.datasets]\nquarry = quarry_data:QUARRY\n")
        (tmp_path / "quarry_data.py").write_text(source)
        monkeypatch.syspath_prepend(tmp_path)

    yield install
    sys.modules.pop("quarry_data", None)


def test_command_finds_entry_point(install_package, command, tmp_path):
    install_package("from pc3d.datasets.segmentation.dales import TILES as QUARRY")
    assert "quarry" in datasets.list_dataset_names()
    root = layouts.write_dales(tmp_path / "data", "dales_txt")
    result = command("evaluate", "quarry", "--data", root, "--predictions", root / "dales_txt/test")
    assert "quarry, split test" in result.out
    with pytest.raises(pc3d.InputError, match=r"no data set 'quary'; use one of .*, quarry"):
        datasets.get_dataset("quary")


@pytest.mark.parametrize(("source", "cause"), [("import absent", "No module named"), ("QUARRY = 1", "got int")])
def test_invalid_entry_point_is_named_in_error(install_package, source, cause):
    install_package(source)
    with pytest.raises(pc3d.InputError, match=f"quarry_data:QUARRY.*{cause}"):
        datasets.get_dataset("quarry")


def test_registration_validates_name_and_scheme():
    dataset = datasets.get_dataset("dales")
    with pytest.raises(pc3d.InputError, match="built-in"):
        datasets.register_dataset("s3dis", dataset)
    with pytest.raises(pc3d.InputError, match="no code under its scheme 'quarry'"):
        datasets.register_dataset("quarry", replace(dataset, scheme="quarry"))


def test_registered_dataset_reaches_cache_workers(tmp_path, monkeypatch):
    def run_jobs_without_registry(job, items, *arguments):
        """Run the jobs as a new process does, without the seconds that it takes to start one."""
        serialized_jobs = cloudpickle.dumps((job, items))
        with monkeypatch.context() as patch:
            patch.setattr(datasets, "_registered_datasets", {})
            job, items = pickle.loads(serialized_jobs)
            list(map(job, items))

    monkeypatch.setattr(cache, "_run_jobs", run_jobs_without_registry)
    datasets.register_dataset("quarry", datasets.get_dataset("dales"))
    recipe = Recipe.load("dales:short", ["data.sources={quarry: 1}", "training.steps=1", "training.crop_points=512"])
    run = train(recipe, layouts.write_dales(tmp_path / "data"), tmp_path / "run")
    assert pc3d.Segmenter.load(run.last).card.trained_on == "quarry, split train, 2 clouds"
