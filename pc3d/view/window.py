"""The Open3D window, and conversion to and from Open3D's clouds. Needs the `view` extra."""

import os
import sys
from itertools import cycle
from typing import Any

import numpy as np

from pc3d.core.cloud import PointCloud, Segmentation
from pc3d.core.errors import Pc3dError, escape_surrogates, require_extra
from pc3d.view import rendering
from pc3d.view.display import Display

_EXPORT_HINT = "write an image or an HTML file instead, with -o cloud.png or -o cloud.html"


def to_open3d(cloud: PointCloud, result: Segmentation | None = None) -> Any:
    """Return an `open3d.geometry.PointCloud` with the class colours of `result`, or else `cloud.rgb`."""
    open3d = _import_open3d()
    open3d_cloud = open3d.geometry.PointCloud(open3d.utility.Vector3dVector(cloud.xyz.copy()))
    colours = cloud.rgb if result is None else result.class_set.get_colours(result.labels)
    if colours is not None:
        open3d_cloud.colors = open3d.utility.Vector3dVector(colours / 255)
    return open3d_cloud


def from_open3d(cloud: Any) -> PointCloud:
    """Convert Open3D's legacy or tensor cloud. A tensor cloud may have `intensity` and `labels` too."""
    if not hasattr(cloud, "point"):
        return PointCloud(np.array(cloud.points), np.array(cloud.colors) if cloud.has_colors() else None)
    columns = {name: values.cpu().numpy().copy() for name, values in cloud.point.items()}
    intensity, labels = (columns[name].ravel() if name in columns else None for name in ("intensity", "labels"))
    return PointCloud(columns.get("positions", np.empty((0, 3))), columns.get("colors"), intensity, labels)


def show(display: Display, colour: str | None = None) -> None:
    """Open a window and block until it is closed. The key C cycles through the colour modes."""
    colour_modes, initial_mode = display.compute_colour_modes(), display.resolve_colour_mode(colour)
    if sys.platform == "linux" and not {"DISPLAY", "WAYLAND_DISPLAY"} & os.environ.keys():
        raise Pc3dError(f"there is no display for a window; {_EXPORT_HINT}")
    open3d, mode_cycle = _import_open3d(), cycle(colour_modes)
    while next(mode_cycle) != initial_mode:
        pass
    centre, radius = rendering.compute_bounding_sphere(display.cloud.xyz)
    cloud = to_open3d(PointCloud(display.cloud.xyz - centre, colour_modes[initial_mode]))

    def cycle_colour_mode(window: Any) -> bool:
        cloud.colors = open3d.utility.Vector3dVector(colour_modes[next(mode_cycle)] / 255)
        return True

    window = open3d.visualization.VisualizerWithKeyCallback()
    with open3d.utility.VerbosityContextManager(open3d.utility.VerbosityLevel.Error):
        if not window.create_window(escape_surrogates(display.title) or "pc3d", 1280, 720):
            raise Pc3dError(f"no window with OpenGL can be opened; {_EXPORT_HINT}")
    try:
        window.add_geometry(cloud)
        window.register_key_callback(ord("C"), cycle_colour_mode)
        options, camera = window.get_render_option(), window.get_view_control()
        options.point_size, options.background_color = 2, (0.08, 0.09, 0.12)
        camera.set_lookat((0, 0, 0))
        camera.set_front((-0.78, -0.37, 0.5))
        camera.set_up((0, 0, 1))
        camera.set_zoom(radius / max(cloud.get_axis_aligned_bounding_box().get_max_extent(), radius))
        window.run()
    finally:
        window.destroy_window()


def _import_open3d() -> Any:
    with require_extra("view"):
        import open3d
    return open3d
