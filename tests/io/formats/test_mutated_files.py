"""Mutated PLY, PCD, E57 and NumPy files are either rejected or read and copied correctly."""

import numpy as np
import pytest

import pc3d
from tests.helpers.cloud_files import MESH, make_pcd_bytes
from tests.helpers.clouds import UTM_OFFSET, make_cloud, make_result
from tests.helpers.e57_files import add_checksums, edit_xml, make_colour_scan, remove_checksums, write_e57
from tests.helpers.fuzzing import FUZZ_ROUNDS, generate_corrupted_copies
from tests.helpers.header_files import write_file

NAMES = [
    *(f"{encoding}.pcd" for encoding in ("ascii", "binary", "binary_compressed", "map")),
    *("mesh.ply", "binary_mesh.ply", "units.ply", "xml.e57", "binary.e57", "fields.npy"),
]


def create_file(path):
    if path.suffix == ".e57":
        fields = {"intensity": ([1, 2, 3], 0, 9), "cartesianInvalidState": ([0, 1, 0], 0, 2)}
        fields, structures = make_colour_scan([1, 2, 3], (0, 4095), (0, 1023), **fields)
        pose = {"rotation": dict.fromkeys("wxyz", 0.5), "translation": dict.fromkeys("xyz", 1.0)}
        write_e57(path, (fields, structures | {"pose": pose}), crs="local")
    elif path.stem in ("map", "fields"):
        pc3d.write(path, make_cloud(5, offset=UTM_OFFSET))
    elif path.suffix == ".pcd":
        path.write_bytes(make_pcd_bytes(path.stem))
    elif path.stem == "units":
        write_file(path, is_ascii=True, comment=b"units mm")
    elif path.stem == "mesh":
        path.write_text(MESH)
    else:
        pc3d.write(path, pc3d.read(create_file(path.with_stem("mesh"))))
    return path


def mutate_content(name, content, rng):
    """E57 checksums are recomputed, so that the mutation reaches the decoder."""
    if name == "xml.e57":
        return edit_xml(content, lambda xml: generate_corrupted_copies(xml, rng))
    if name == "binary.e57":
        logical = bytearray(remove_checksums(content))
        logical[rng.integers(8, logical.index(b"<?xml"))] = rng.choice([0, 1, 2, 127, 255])
        return add_checksums(bytes(logical))
    return generate_corrupted_copies(content, rng)


def check_mutation(path, content, seed):
    path.write_bytes(mutate_content(path.name, content, np.random.default_rng(seed)))
    copy = path.with_name("copy" + path.suffix.replace(".e57", ".ply"))
    try:
        cloud = pc3d.read(path)
        pc3d.write(copy, cloud, make_result(cloud))
    except pc3d.InputError as error:
        assert path.name in str(error)
        assert "\n" not in str(error)
    else:
        np.testing.assert_array_equal(pc3d.read(copy).xyz, cloud.xyz)


@pytest.mark.filterwarnings("error::RuntimeWarning")
@pytest.mark.parametrize("name", NAMES)
def test_mutated_file_is_rejected_or_copied(tmp_path, name):
    content = create_file(tmp_path / name).read_bytes()
    for seed in range(FUZZ_ROUNDS):
        check_mutation(tmp_path / name, content, seed)
