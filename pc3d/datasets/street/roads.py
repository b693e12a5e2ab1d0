"""The road network: curved roads and their junctions, with plots on both sides of each road."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.random import Generator

from pc3d.datasets.street import materials as m
from pc3d.datasets.street.shapes import WORLD, Frame

PLOT_COUNT = 16  # per side of a road, after which they repeat


class Plot(NamedTuple):
    """A section of roadside, from the carriageway outwards. Lengths are metres; 0 means absent.

    Attributes:
        bay_width: of the parking strip, which lies before the kerb.
        verge_width, pavement_width: of the grass strip behind the kerb, and of the pavement behind that.
        driveway_slope: relative to the lot's slope.
        driveway_start: the distance along the plot at which a driveway starts, over a dropped kerb.
        step_height, lot_slope: the rise of the lot behind the pavement.
        setback: from the lot's edge to its house; negative for open land.
        bay_material, pavement_material, driveway_material, lot_material: indices into `RoadNetwork.materials`.
    """

    bay_width: float
    kerb_height: float
    verge_width: float
    pavement_width: float
    driveway_slope: float
    verge_slope: float
    driveway_start: float
    driveway_width: float
    step_height: float
    lot_slope: float
    setback: float
    bay_material: int
    pavement_material: int
    driveway_material: int
    lot_material: int


@dataclass(frozen=True)
class Road:
    """A road whose centre line is y = curvature x² / 2 in `frame`, for x >= `start`.

    Attributes:
        half_width: half the carriageway's width, without parking.
        island_half_width: half the width of its median strip.
        plots: on its right, and on its left.
    """

    frame: Frame
    curvature: float
    start: float
    half_width: float
    island_half_width: float
    has_markings: bool
    plot_length: float
    plots: tuple[list[Plot], list[Plot]]

    def to_road_coordinates(self, x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the distance of points along the road, and to the left of its centre line."""
        (cos, sin), (x0, y0) = self.frame.axes[0, :2].tolist(), self.frame.origin[:2].tolist()
        longitudinal, lateral = (x - x0) * cos + (y - y0) * sin, (y - y0) * cos - (x - x0) * sin
        slope = self.curvature * longitudinal
        squared_norm = 1 + slope * slope
        lateral -= slope * longitudinal / 2
        return longitudinal + lateral * slope / squared_norm, lateral / np.sqrt(squared_norm)

    def get_frame(self, longitudinal: float, left: bool = True) -> Frame:
        """Return the frame on the centre line at `longitudinal`, with y towards the given side."""
        frame = self.frame.make_child(
            longitudinal, self.curvature * longitudinal**2 / 2, yaw=np.arctan(self.curvature * longitudinal)
        )
        return frame if left else frame.mirror_y()


@dataclass(frozen=True)
class RoadNetwork:
    """Roads, of which the first passes the origin along x, and the kerb radius at junctions."""

    roads: list[Road]
    corner_radius: float
    materials: list[m.Material]


# Indices of the first materials. Each road's asphalt follows, in road order.
MARKING, KERB, VERGE, ISLAND, ASPHALT = range(5)


def sample_road_network(rng: Generator) -> RoadNetwork:
    """Sample a road network, ranging from a rural road to an urban crossing."""
    urbanisation = rng.uniform(0.05, 1.0)
    grass = (m.MEADOW if rng.random() < 0.25 else m.GRASS).sample_variant(rng)
    branch_count = int(rng.choice(4, p=[0.2, 0.35, 0.35, 0.1]))
    island = m.OTHER_GROUND.sample_variant(rng) if rng.random() < 0.3 else grass
    asphalt = (m.SETTS if rng.random() < 0.15 else m.ASPHALT).sample_variant(rng)
    materials = [m.MARKING, m.KERB.sample_variant(rng), grass, island, asphalt]
    materials += [asphalt if rng.random() < 0.5 else m.ASPHALT.sample_variant(rng) for _ in range(branch_count)]

    def sample_road(
        road_index: int, frame: Frame, start: float, half_width: float, island_half_width: float = 0
    ) -> Road:
        plot_length = rng.uniform(11, 22)
        right, left = (_sample_plots(rng, urbanisation, plot_length, ASPHALT + road_index, materials) for _ in range(2))
        curvature = rng.normal(0, 0.012) * rng.random()
        is_marked = rng.random() < half_width / 3 - 0.6
        return Road(frame, curvature, start, half_width, island_half_width, is_marked, plot_length, (right, left))

    half_width = 2.1 + 5 * rng.random() ** 2
    island_half_width = rng.uniform(0.6, 2.0) if rng.random() < 0.1 else 0.0
    lateral_offset = island_half_width + rng.uniform(
        min(1.3, half_width - 1.3) * bool(island_half_width), half_width - 1.3
    )
    main_frame = WORLD.make_child(yaw=rng.normal(0, 0.06)).make_child(
        y=lateral_offset
    )  # the sensors are in the right lane
    roads = [sample_road(0, main_frame, -np.inf, half_width + island_half_width, island_half_width)]
    left = rng.random() < 0.5
    longitudinal = rng.normal(0, 9)
    for road_index in range(1, branch_count + 1):
        yaw = (np.pi / 2 + np.clip(rng.normal(0, 0.35), -0.8, 0.8)) * (1 if left else -1)
        junction_frame = roads[0].get_frame(longitudinal).make_child(yaw=yaw)
        roads.append(sample_road(road_index, junction_frame, 0, 2.0 + 3 * rng.random() ** 2))
        left = not left
        is_crossing = road_index == 1 and rng.random() < 0.5
        longitudinal += rng.normal(0, 2) if is_crossing else rng.choice([-1, 1]) * rng.uniform(22, 45)
    return RoadNetwork(roads, rng.uniform(2, 10), materials)


def _sample_plots(
    rng: Generator, urbanisation: float, plot_length: float, asphalt_index: int, materials: list[m.Material]
) -> list[Plot]:
    """Sample plots that share a kerb and a pavement, and append their materials to `materials`."""

    def add_material(material: m.Material) -> int:
        materials.append(material.sample_variant(rng))
        return len(materials) - 1

    def sample_optional(probability: float, low: float, high: float) -> float:
        return rng.uniform(low, high) if rng.random() < probability else 0.0

    is_paved = rng.random() < 0.45 + urbanisation
    pavement_width = (1.2 + 3 * rng.random() ** 2) * is_paved
    verge_width = sample_optional(0.65 - 0.5 * urbanisation, 0.8, 4.5) if is_paved else rng.uniform(0.5, 4)
    kerb_height = 0.02 + 0.13 * rng.random() ** 0.8 if is_paved or rng.random() < 0.4 else 0.0
    bay_width = sample_optional(0.1 + 0.4 * urbanisation, 1.9, 2.4) or sample_optional(0.05, 4.4, 5.2)
    bay_material = add_material(m.PARKING) if rng.random() < 0.75 else asphalt_index
    pavement_material = add_material(m.PAVING if rng.random() < 0.65 else m.FOOTPATH)
    slope, house_probability = rng.normal(0.06, 0.2) * rng.random(), 0.1 + 0.9 * urbanisation

    verge_slope = rng.normal(0, 0.12) * rng.random()

    plots = []
    for _ in range(PLOT_COUNT):
        has_house = rng.random() < house_probability
        plot_bay_width = bay_width * (rng.random() < 0.75)
        is_terraced = has_house and is_paved and rng.random() < urbanisation - 0.5
        driveway_width = sample_optional(0.75 if has_house else 0.1, 2.5, 6.5)
        lot_materials = [m.GRASS, m.PAVING, m.WEEDS, m.PARKING, m.MEADOW]
        lot_probabilities = [0.53, 0.15, 0.18, 0.04, 0.1] if has_house else [0.38, 0.01, 0.18, 0.03, 0.4]
        driveway_materials = [m.PAVING, m.PAVING, m.PAVING, m.FOOTPATH, m.PARKING, m.OTHER_GROUND]
        plots.append(
            Plot(
                bay_width=plot_bay_width,
                kerb_height=kerb_height,
                verge_width=verge_width + (bay_width - plot_bay_width) * bool(verge_width),
                pavement_width=pavement_width + (bay_width - plot_bay_width) * (not verge_width),
                driveway_slope=rng.normal(-0.01, 0.07) * rng.random(),
                verge_slope=verge_slope,
                driveway_start=rng.uniform(0, 1) ** 0.3 * (plot_length - driveway_width),
                driveway_width=driveway_width,
                step_height=sample_optional(0.4 if has_house else 0.1, 0.02, 0.35),
                lot_slope=rng.normal(0.02, 0.05) if has_house else slope + rng.normal(0, 0.02),
                setback=0.0 if is_terraced else 1.5 + 8 * rng.random() ** 1.5 if has_house else -1.0,
                bay_material=bay_material,
                pavement_material=pavement_material,
                driveway_material=pavement_material
                if rng.random() < 0.3
                else add_material(driveway_materials[rng.integers(6)]),
                lot_material=add_material(lot_materials[rng.choice(5, p=lot_probabilities)]),
            )
        )
    return plots
