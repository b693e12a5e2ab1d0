"""Visualization of point clouds as an image, an HTML file or a window."""

from pc3d.view.captions import draw_title
from pc3d.view.confusion import render_confusion
from pc3d.view.display import Display
from pc3d.view.html_export import save_page
from pc3d.view.rendering import check_image_path, render, save_picture
from pc3d.view.window import from_open3d, show, to_open3d

__all__ = [
    "Display",
    "check_image_path",
    "draw_title",
    "from_open3d",
    "render",
    "render_confusion",
    "save_page",
    "save_picture",
    "show",
    "to_open3d",
]
