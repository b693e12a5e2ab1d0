"""Export of a cloud as a self-contained HTML file that draws it with deck.gl."""

import base64
import html
import json
import re
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from pc3d.core.errors import escape_surrogates
from pc3d.core.files import AnyPath, create_atomic_path
from pc3d.view import rendering
from pc3d.view.captions import get_display_colours
from pc3d.view.display import Display


def save_page(path: AnyPath, display: Display, colour: str | None = None) -> None:
    """Write an interactive HTML file, whose initial colour mode is `colour`."""
    title = escape_surrogates(display.title)
    substitutions = {
        "TITLE": html.escape(title or "pc3d"),
        "CONTENT": json.dumps({"title": title} | _build_content(display, colour)).replace("<", "\\u003c"),
        "LIBRARY": _read_deck_script(),
    }
    template = (files("pc3d.view") / "viewer.html").read_text("utf-8")
    with create_atomic_path(path) as temporary_path:
        temporary_path.write_text(re.sub(r"@(\w+)@", lambda match: substitutions[match[1]], template), "utf-8")


def _build_content(display: Display, colour: str | None) -> dict[str, object]:
    """Return the data that the script in viewer.html reads."""
    result, xyz = display.result, display.cloud.xyz
    labels = np.full(len(xyz), -1) if result is None else result.labels
    # Grouped by class, so that each can be hidden, and shuffled, so that any prefix is a random sample.
    order = np.random.default_rng(0).permutation(len(xyz))
    order = order[labels[order].argsort(kind="stable")]
    centre, radius = rendering.compute_bounding_sphere(xyz)
    groups = []
    for label, sample_count in zip(*np.unique_counts(labels), strict=True):
        name, rgb, count = "no label", [128] * 3, display.point_count - sum(display.counts.values())
        if result is not None and label >= 0:
            name = result.classes[label]
            rgb, count = get_display_colours(result.class_set, label).tolist(), display.counts[name]
        groups.append({"name": name, "colour": rgb, "count": count, "sampleCount": int(sample_count)})
    return {
        "pointCount": display.point_count,
        "isLabelled": result is not None,
        "groups": groups,
        "errorCounts": display.errors.counts() if display.errors is not None else None,
        "defaultMode": display.resolve_colour_mode(colour),
        "colourModes": {
            mode: _encode_base64(colours[order]) for mode, colours in display.compute_colour_modes().items()
        },
        "positions": _encode_base64(((xyz[order] - centre) / radius).clip(-1e6, 1e6).astype("<f4")),
    }


def _encode_base64(values: np.ndarray) -> str:
    return base64.b64encode(values.tobytes()).decode()


def _read_deck_script() -> str:
    """Return the deck.gl bundle that pydeck ships. Importing pydeck itself would load pandas."""
    spec = find_spec("pydeck")
    assert spec and spec.origin
    script = (Path(spec.origin).parent / "nbextension/static/index.js").read_text("utf-8")
    return re.sub(r"(?m)^//# sourceMappingURL.*", "", script).replace("</script", "<\\/script")
