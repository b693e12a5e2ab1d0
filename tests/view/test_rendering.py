import cv2
import numpy as np
import pytest

from pc3d import InputError, PointCloud, Segmentation
from pc3d.core.classes import SEMANTICKITTI
from pc3d.view.rendering import render, save_picture

SIZE = (320, 200)
RED, GREEN = (255, 0, 0), (0, 255, 0)


def make_plane(z=0.0):
    x, y = np.mgrid[-10:10:120j, -10:10:120j].reshape(2, -1)
    return np.c_[x, y, np.full_like(x, z)]


def make_uniform_cloud(xyz, colour):
    return PointCloud(xyz, np.broadcast_to(colour, xyz.shape))


def compute_channel_mask(image, channel):
    """Return the mask of pixels in which `channel` exceeds both other channels by more than 40."""
    return image[..., channel] > np.delete(image, channel, axis=2).max(axis=2).astype(int) + 40


@pytest.mark.parametrize("step", [1, -1])
def test_near_points_occlude_far_points(step):
    xyz = np.r_[make_plane(0), make_plane(1)]
    cloud = PointCloud(xyz, np.where(xyz[:, 2:] > 0, RED, GREEN))[::step]
    image = render(cloud, size=SIZE, elevation=80)
    assert (image.shape, image.dtype) == ((200, 320, 3), np.uint8)
    assert compute_channel_mask(image, 0)[70:130, 130:190].mean() > 0.85


def test_zero_azimuth_maps_x_up_and_y_left():
    xyz = make_plane()
    cloud = PointCloud(xyz, np.where((xyz[:, :1] > 0) & (xyz[:, 1:2] > 0), RED, GREEN))
    rows, columns = np.nonzero(compute_channel_mask(render(cloud, size=SIZE, azimuth=0), 0))
    assert rows.mean() < 80
    assert columns.mean() < 140


@pytest.mark.filterwarnings("error")
def test_framing_ignores_offset_outliers_and_nan():
    expected_mask = compute_channel_mask(render(make_uniform_cloud(make_plane(), RED), size=SIZE), 0)
    perturbed_xyz = np.r_[make_plane(), [[3e5, 0, 0], [np.nan, 0, 0], [0, np.inf, 0]]] + (6e5, 48e5, 300)
    assert expected_mask.mean() > 0.2
    assert (
        compute_channel_mask(render(make_uniform_cloud(perturbed_xyz, RED), size=SIZE), 0) == expected_mask
    ).mean() > 0.97


@pytest.mark.parametrize("xyz", [np.zeros((0, 3)), np.full((4, 3), np.nan), np.ones((50, 3))])
@pytest.mark.filterwarnings("error")
def test_degenerate_cloud_renders_without_warning(xyz):
    changed_mask = render(PointCloud(xyz), size=SIZE) != render(PointCloud(xyz[:0]), size=SIZE)
    assert changed_mask.any() == np.isfinite(xyz).any()


def test_result_sets_class_colours_and_legend():
    cloud = make_uniform_cloud(make_plane(), RED)
    labels = np.full(len(cloud), SEMANTICKITTI.names.index("vegetation"))
    result = Segmentation(labels, np.ones(len(cloud)), SEMANTICKITTI)
    image = render(cloud, result, SIZE)
    assert compute_channel_mask(image, 1)[100, 160]
    assert not compute_channel_mask(image, 0).any()
    labels[0] = SEMANTICKITTI.names.index("traffic-sign")
    assert compute_channel_mask(render(cloud, result, SIZE)[-20:], 0).sum() > 20
    assert render(cloud, result, SIZE, title="A scan")[:25, :60].min(axis=2).max() > 150
    with pytest.raises(InputError, match="labels"):
        render(cloud[:5], result)


def test_save_picture_stacks_panels_at_common_width(tmp_path):
    panels = [np.full((20, 100, 3), RED, np.uint8), np.full((15, 50), 90, np.uint8)]
    save_picture(tmp_path / "a.png", panels)
    image = cv2.imread(str(tmp_path / "a.png"))[..., ::-1]
    assert image.shape == (20 + 4 + 30, 100, 3)
    assert (image[:20] == RED).all()
    assert (image[24:] == 90).all()


@pytest.mark.parametrize(
    ("name", "panels"), [("a.jpg", [np.zeros((4, 4), np.uint8)]), ("a.png", []), ("a.png", [np.zeros((4, 4))])]
)
def test_invalid_image_arguments_write_no_file(tmp_path, name, panels):
    with pytest.raises(InputError, match=name):
        save_picture(tmp_path / name, panels)
    assert not list(tmp_path.iterdir())
