"""A heat map of a confusion matrix, drawn with OpenCV because Matplotlib is slow to import."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from pc3d.view.captions import draw_text, measure_text_width

_ENTRY_SIZE_PIXELS, _FONT_SIZE, _BASELINE_OFFSET = 34, 13.5, 22  # pixels
_WHITE, _BLUE, _TEXT_COLOUR = (255, 255, 255), (20, 70, 160), (30, 30, 30)


def render_confusion(classes: Sequence[str], confusion: ArrayLike, title: str = "") -> np.ndarray:
    """Return an (H, W, 3) uint8 RGB image of `confusion[true, predicted]`, in percent of each row."""
    counts = np.asarray(confusion)
    heat_map = _render_heat_map(counts[:, : len(classes)] / np.maximum(counts.sum(axis=1, keepdims=True), 1))

    margin = max(measure_text_width(name, _FONT_SIZE) for name in classes) + 20
    axis_labels = np.full((len(heat_map), margin, 3), 255, np.uint8)
    for row, name in enumerate(classes):
        draw_text(axis_labels, name, 10, row * _ENTRY_SIZE_PIXELS + _BASELINE_OFFSET, _FONT_SIZE, _TEXT_COLOUR)
    corner = np.full((margin, margin, 3), 255, np.uint8)
    image = np.vstack([np.hstack([corner, np.rot90(axis_labels)]), np.hstack([axis_labels, heat_map])])

    lines = [*title.split("; "), "rows: true class; columns: predicted; % of each row"]
    right_padding = 20 + max(0, *(measure_text_width(line, _FONT_SIZE) - image.shape[1] for line in lines))
    image = np.pad(image, [(20 * len(lines) + 10, 20), (0, right_padding), (0, 0)], constant_values=255)
    for line_number, line in enumerate(lines, 1):
        draw_text(image, line, 10, 20 * line_number, _FONT_SIZE, _TEXT_COLOUR)
    return image


def _render_heat_map(fractions: np.ndarray) -> np.ndarray:
    colours = (_WHITE + fractions[..., None] ** 0.6 * np.subtract(_BLUE, _WHITE)).astype(np.uint8)
    image = colours.repeat(_ENTRY_SIZE_PIXELS, axis=0).repeat(_ENTRY_SIZE_PIXELS, axis=1)
    image[::_ENTRY_SIZE_PIXELS] = image[:, ::_ENTRY_SIZE_PIXELS] = 225
    for row, column in np.argwhere(fractions >= 0.005).tolist():
        text = f"{100 * fractions[row, column]:.0f}"
        x = column * _ENTRY_SIZE_PIXELS + (_ENTRY_SIZE_PIXELS - measure_text_width(text, _FONT_SIZE)) // 2
        colour = _WHITE if fractions[row, column] > 0.4 else _TEXT_COLOUR
        draw_text(image, text, x, row * _ENTRY_SIZE_PIXELS + _BASELINE_OFFSET, _FONT_SIZE, colour)
    return image
