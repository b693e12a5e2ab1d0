"""Finding input files: symbolic links, unreadable paths and glob characters."""

import os
from pathlib import Path

import pytest

import pc3d
from pc3d.io.output_paths import map_output_paths


def create_files(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(b"content")


def get_planned_names(input_path, output_directory):
    """Return the relative output paths, and the names of the paths with errors."""
    outputs, errors = map_output_paths([input_path], output_directory)
    names = sorted(path.relative_to(output_directory).as_posix() for path in outputs.values())
    return names, sorted(path.name for path in errors)


@pytest.mark.parametrize("pattern", ["", "**/*.ply", "**"])
def test_links_are_followed_once(tmp_path, pattern):
    create_files(tmp_path, "in/z/a.ply", "disk/b.ply", "sibling.ply", "in/out/old.ply", "in/.c.ply")
    links = {
        "in/linked": "disk",
        "in/linked_again": "disk",
        "in/alias": "in/z",
        "in/alias.ply": "in/z/a.ply",
        "in/z/loop": "in",
        "disk/back": "in",
        "in/parent": ".",
        "in/results": "in/out",
        "in/unmounted": "missing",
        "in/manual.pdf": "missing",
        "in/self.ply": "in/self.ply",
    }
    for name, target in links.items():
        (tmp_path / name).symlink_to(tmp_path / target)
    expected = ["linked/b.ply", "z/a.ply"], ["self.ply", "unmounted"]
    assert get_planned_names(tmp_path / "in" / pattern, tmp_path / "in/out") == expected


@pytest.mark.parametrize("pattern", ["", "*/*.ply", "**/*.ply"])
def test_unreadable_directory_is_reported(tmp_path, monkeypatch, pattern):
    create_files(tmp_path, "in/locked/a.ply", "in/open/b.ply")
    scandir = os.scandir

    def scan_or_deny_directory(path):  # mode bits do not stop root, which CI may be
        if Path(path).name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_or_deny_directory)
    assert get_planned_names(tmp_path / "in" / pattern, tmp_path / "out") == (["open/b.ply"], ["locked"])
    with pytest.raises(pc3d.InputError, match="locked: cannot be read"):
        pc3d.io.find_clouds(tmp_path / "in")


@pytest.mark.parametrize(
    ("input_name", "expected"),
    [
        ("Site [2024]", ["[x]/b.ply", "a1.ply", "a[1].ply"]),
        ("Site [2024]/*.ply", ["a1.ply", "a[1].ply"]),
        ("Site [2024]/a[1].ply", ["a[1].ply"]),
        ("Site [2024]/a[0-9].ply", ["a1.ply"]),
        ("Site [2024]/missing.ply", ["missing.ply"]),
        ("*/[x]/*.ply", ["Site [2024]/[x]/b.ply"]),
    ],
)
def test_existing_path_with_brackets_is_literal(tmp_path, input_name, expected):
    create_files(tmp_path / "Site [2024]", "a1.ply", "a[1].ply", "[x]/b.ply")
    create_files(tmp_path / "Site 2", "decoy.ply", "missing.ply")
    assert get_planned_names(tmp_path / input_name, tmp_path / "out") == (expected, [])


def test_broken_link_fails_without_stopping_other_files(command, scene, tmp_path):
    pc3d.write(tmp_path / "in/a.ply", scene.scan[::40])
    (tmp_path / "in/b.laz").symlink_to(tmp_path / "missing.laz")
    result = command("segment", tmp_path / "in", "-o", tmp_path / "out")
    assert (result.status, len(result.errors)) == (1, 1)
    assert "b.laz: broken symbolic link" in result.errors[0]
    assert "1 file(s) labelled, 1 failed" in result.out
