"""Text, titles and legends, drawn in place on (H, W, 3) uint8 RGB images."""

import cv2
import numpy as np

from pc3d.core.classes import ClassSet
from pc3d.core.cloud import Segmentation
from pc3d.core.errors import escape_surrogates

_FONT = cv2.FONT_HERSHEY_SIMPLEX
_FONT_HEIGHT = 30  # pixels at OpenCV's font scale 1
_CAPTION_COLOUR = (236, 239, 244)
_BACKGROUND_DIVISOR = 3  # darkens the image behind a caption


def get_display_colours(class_set: ClassSet, labels: np.ndarray) -> np.ndarray:
    """Return the (..., 3) uint8 colours of `labels`, brightened to be visible on a dark background."""
    colours = class_set.get_colours(labels).astype(np.float32)
    gain = np.maximum(135 / colours.max(axis=-1, keepdims=True).clip(min=1), 1)
    return (38 + 0.85 * gain * colours).astype(np.uint8)


def draw_title(image: np.ndarray, title: str) -> None:
    """Draw `title` in the top left corner of `image`, in a size proportional to the image's width."""
    if title:
        font_size = _compute_font_size(image)
        title_width = measure_text_width(title, 1.25 * font_size)
        image[: round(2.6 * font_size), : title_width + 2 * font_size] //= _BACKGROUND_DIVISOR
        draw_text(image, title, font_size, round(1.75 * font_size), 1.25 * font_size)


def draw_legend(image: np.ndarray, result: Segmentation) -> None:
    """List the classes present in `result` along the bottom edge, most frequent first."""
    font_size, counts = _compute_font_size(image), result.counts()
    colours = get_display_colours(result.class_set, np.arange(len(counts))).tolist()
    entries, x, line_index = [], font_size, 0
    for name in sorted(filter(counts.get, counts), key=lambda name: -counts[name]):
        width = measure_text_width(name, font_size) + round(2.4 * font_size)
        if x > font_size and x + width > image.shape[1]:
            x, line_index = font_size, line_index + 1
        entries.append((name, x, line_index))
        x += width
    if not entries:
        return
    line_height = round(1.6 * font_size)
    top = len(image) - (line_index + 1) * line_height - font_size // 2
    image[max(top, 0) :] //= _BACKGROUND_DIVISOR
    for name, x, line_index in entries:
        y = top + line_index * line_height + font_size
        colour = colours[result.classes.index(name)]
        cv2.circle(image, (x + font_size // 2, y), round(0.4 * font_size), colour, -1, cv2.LINE_AA)
        draw_text(image, name, x + round(1.25 * font_size), y + round(0.35 * font_size), font_size)


def measure_text_width(text: str, font_size: float) -> int:
    """Return the width of `text` in pixels. `font_size` is in pixels too."""
    return cv2.getTextSize(escape_surrogates(text), _FONT, font_size / _FONT_HEIGHT, 1)[0][0]


def draw_text(
    image: np.ndarray, text: str, x: int, y: int, font_size: float, colour: tuple[int, int, int] = _CAPTION_COLOUR
) -> None:
    """Draw `text` with the left end of its baseline at pixel (`x`, `y`)."""
    # OpenCV crashes the process on a lone surrogate.
    cv2.putText(image, escape_surrogates(text), (x, y), _FONT, font_size / _FONT_HEIGHT, colour, 1, cv2.LINE_AA)


def _compute_font_size(image: np.ndarray) -> int:
    return max(image.shape[1] // 80, 10)
