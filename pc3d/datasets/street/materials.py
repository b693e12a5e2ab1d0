"""Surface materials: their class, and their appearance to each sensor."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from pc3d.datasets.street.noise import sample_volume_noise

Colour = tuple[float, float, float]


@dataclass(frozen=True)
class Material:
    """Remissions follow those of each class in SemanticKITTI's training sequences.

    Attributes:
        label: raw SemanticKITTI id.
        colour: RGB 0-255 in full light.
        contrast: strength of the texture in images.
        remission: mean and standard deviation of the returns that are not dark.
        dark_fraction: fraction of returns with remission 0.
        dropout: fraction of beams that never return.
        roughness: metres of relief too fine to model, added to the scanner's range noise.
        bump_height: metres of relief of the ground that it covers.
        gloss: the specular fraction of its light, which causes false stereo matches.
        is_solid: maps (3, N) surface points to a mask of those that are not in a gap.
        window_fraction: the fraction of the bays on vertical faces that have a window.
    """

    label: int
    colour: Colour
    contrast: float
    remission: tuple[float, float]
    dark_fraction: float = 0.02
    dropout: float = 0.01
    roughness: float = 0.0
    bump_height: float = 0.0
    gloss: float = 0.0
    is_solid: Callable[[np.ndarray], np.ndarray] | None = None
    window_fraction: float = 0.0

    def sample_variant(self, rng: np.random.Generator, palette: tuple[Colour, ...] = ()) -> Material:
        """Return a random variant of this material, in its colour or one from `palette`."""
        colour = rng.choice(palette or (self.colour,)) * rng.uniform(0.85, 1.15)
        red, green, blue = colour * rng.uniform(0.985, 1.015, 3)
        mean, deviation = self.remission
        remission_range = 0.22 if self.bump_height else 0.4  # the ground varies less than objects
        roughness_scale, bump_scale, gloss_scale = np.exp(rng.uniform(-0.9, 0.6, 3)).tolist()
        return replace(
            self,
            colour=(red, green, blue),
            contrast=self.contrast * rng.uniform(0.5, 1.3),
            remission=(mean * (1 + remission_range * rng.uniform(-1, 1)), deviation * rng.uniform(0.7, 1.2)),
            roughness=self.roughness * roughness_scale,
            bump_height=self.bump_height * bump_scale,
            gloss=min(self.gloss * gloss_scale, 0.9),
        )


def _compute_leaf_mask(points: np.ndarray) -> np.ndarray:
    return 0.6 * sample_volume_noise(points) + 0.4 * sample_volume_noise(points * 0.23) < 0.5


def _compute_twig_mask(points: np.ndarray) -> np.ndarray:
    return 0.6 * sample_volume_noise(points) + 0.4 * sample_volume_noise(points * 0.11) < 0.33


def _compute_mesh_mask(points: np.ndarray) -> np.ndarray:
    return (sample_volume_noise(points * 3) < 0.3) | (points[2] % 0.9 < 0.04)


def _compute_slat_mask(points: np.ndarray) -> np.ndarray:
    x, y, z = points
    return ((x + y) % 0.19 < 0.12) | (z % 0.6 < 0.1)


ASPHALT = Material(40, (128, 126, 126), 0.10, (0.275, 0.05), 0.002, 0.003, 0.0012, 0.003)
MARKING = Material(60, (235, 235, 228), 0.07, (0.44, 0.15), 0.002, 0.003, 0.0007, 0.002)
PARKING = Material(44, (138, 132, 128), 0.14, (0.30, 0.05), 0.002, 0.003, 0.0025, 0.004)
PAVING = Material(48, (168, 158, 150), 0.13, (0.315, 0.05), 0.002, 0.003, 0.0013, 0.003)
SETTS = replace(PARKING, label=ASPHALT.label)
FOOTPATH = replace(ASPHALT, label=PAVING.label, remission=(0.29, 0.05))
OTHER_GROUND = replace(PAVING, label=49, roughness=0.003)
KERB = Material(48, (188, 186, 180), 0.11, (0.32, 0.06), 0.002, 0.003, 0.002, 0.003)
GRASS = Material(72, (104, 128, 62), 0.26, (0.375, 0.07), 0.005, 0.005, 0.007, 0.011)
MEADOW = replace(GRASS, colour=(128, 134, 70), roughness=0.026, bump_height=0.04)
WEEDS = Material(70, (84, 110, 54), 0.38, (0.35, 0.11), 0.02, 0.01, 0.06, 0.12)
FACADE = Material(50, (225, 215, 195), 0.07, (0.4, 0.08), roughness=0.014)
PLASTER = Material(50, (205, 200, 190), 0.08, (0.37, 0.08), roughness=0.01)
ROOF = Material(50, (150, 82, 62), 0.20, (0.28, 0.09), dark_fraction=0.08)
WALL = Material(51, (170, 165, 155), 0.18, (0.36, 0.08), dark_fraction=0.03, roughness=0.014)
FENCE = Material(
    51, (130, 100, 72), 0.18, (0.33, 0.11), dark_fraction=0.06, roughness=0.018, is_solid=_compute_slat_mask
)
MESH = replace(FENCE, remission=(0.22, 0.13), dark_fraction=0.2, roughness=0.01, is_solid=_compute_mesh_mask)
LEAVES = Material(70, (84, 116, 52), 0.42, (0.36, 0.12), 0.04, 0.03, 0.10, is_solid=_compute_leaf_mask)
TWIGS = replace(LEAVES, roughness=0.16, is_solid=_compute_twig_mask)
THICKET = Material(70, (62, 90, 44), 0.45, (0.35, 0.11), 0.04, 0.02, 0.05)
BARK = Material(71, (100, 84, 68), 0.30, (0.35, 0.10), dark_fraction=0.08, roughness=0.02)
METAL = Material(80, (150, 154, 158), 0.08, (0.32, 0.15), dark_fraction=0.25)
SIGN = Material(81, (40, 90, 190), 0.12, (0.72, 0.25), dark_fraction=0.05)
PAINT = Material(10, (180, 184, 190), 0.025, (0.26, 0.17), dark_fraction=0.48, dropout=0.08, gloss=0.25)
GLASS = Material(10, (52, 64, 76), 0.04, (0.12, 0.10), 0.75, 0.55, 0.05, gloss=0.6)
TYRE = Material(10, (34, 34, 36), 0.20, (0.14, 0.08), dark_fraction=0.6, dropout=0.1)
LAMP = Material(10, (190, 30, 28), 0.15, (0.60, 0.25), dark_fraction=0.1)
PLATE = Material(10, (230, 230, 225), 0.25, (0.90, 0.10))
FRAME = Material(11, (70, 74, 84), 0.10, (0.22, 0.14), 0.3, 0.1, 0.01)
SPOKES = replace(FRAME, dropout=0.6)
LORRY = Material(18, (225, 225, 222), 0.02, (0.33, 0.13), 0.15, 0.03, gloss=0.1)
CLOTH = Material(30, (60, 70, 110), 0.18, (0.40, 0.14), roughness=0.015)
SKIN = Material(30, (205, 160, 130), 0.10, (0.36, 0.10))

FACADES = ((232, 224, 205), (236, 234, 228), (226, 200, 150), (186, 128, 104), (196, 200, 204))
ROOFS = ((150, 82, 62), (120, 72, 58), (84, 84, 90))
FENCES = ((130, 100, 72), (86, 70, 58), (200, 200, 196), (72, 92, 80))
FOLIAGE = ((84, 116, 52), (108, 132, 56), (64, 98, 54))
SIGNS = ((40, 90, 190), (205, 45, 40), (235, 195, 50), (230, 230, 230))
PAINTS = ((185, 188, 194), (232, 232, 230), (44, 46, 52), (48, 72, 130), (165, 36, 34))
CLOTHES = ((60, 70, 110), (45, 45, 50), (170, 60, 55), (205, 200, 190), (80, 110, 85))

BAY, STOREY = 2.8, 2.9  # metres; building dimensions are multiples of these


def compute_window_depth(facade_x: np.ndarray, height: np.ndarray, window_fraction: np.ndarray) -> np.ndarray:
    """Return the distance in metres inside the nearest window's edge; negative on the wall."""
    has_window = (facade_x // BAY * 0.618 + 7 * window_fraction) % 1 < window_fraction
    horizontal_depth = np.where(has_window, 0.4 + 5 * window_fraction % 0.6, -1) - np.abs(facade_x % BAY - BAY / 2)
    return np.minimum(horizontal_depth, 0.68 - np.abs(height % STOREY - 1.75))
