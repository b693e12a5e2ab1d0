"""The ground of a road network: its height, its material and its intersections with rays."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from pc3d.datasets.street import roads
from pc3d.datasets.street.noise import sample_smooth_noise
from pc3d.datasets.street.roads import PLOT_COUNT, Plot, RoadNetwork
from pc3d.datasets.street.shapes import Rays

_KERB_WIDTH, _MIN_KERB_HEIGHT, _RAMP_LENGTH = 0.15, 0.02, 1.2  # metres
_SAMPLE_RATIO = 1.013  # between the ranges of consecutive samples along a ray
_MAX_SAMPLE_RANGE, _HORIZON_RANGE = 110.0, 400.0  # metres


class RoadCoordinates(NamedTuple):
    """The coordinates of ground points relative to the road network.

    Attributes:
        road_index, longitudinal, lateral: the nearest road's index, and the coordinates on it.
        plot: a `Plot` of arrays.
        kerb_distance: metres behind the kerb; negative on the road.
        lot_distance: metres behind the pavement.
        driveway_distance: metres along the road from the driveway; negative in it.
    """

    road_index: np.ndarray
    longitudinal: np.ndarray
    lateral: np.ndarray
    plot: Any
    kerb_distance: np.ndarray
    lot_distance: np.ndarray
    driveway_distance: np.ndarray


class _PlotRows:
    """Selected rows of a plot table. Each column is gathered on access."""

    def __init__(self, table: np.ndarray, plot_indices: np.ndarray) -> None:
        self._table, self._rows = table, plot_indices

    def __getattr__(self, name: str) -> np.ndarray:
        return self._table[Plot._fields.index(name)].take(self._rows)


@dataclass(frozen=True)
class Ground:
    """The ground surface, horizontal and at z = 0 under the sensors except for the camber.

    Attributes:
        plot_table: (fields, plots) float32, one row for each field of `Plot`.
        camber: how far the gutter lies below the road's crown.
        pavement_slope: towards the road.
        hills: (N, 4) sinusoids: amplitude, wave numbers in x and y, and phase.
    """

    road_network: RoadNetwork
    plot_table: np.ndarray
    camber: float
    pavement_slope: float
    hills: np.ndarray

    @classmethod
    def sample_random(cls, rng: Generator) -> Ground:
        network = roads.sample_road_network(rng)
        plots = [plot for road in network.roads for side in road.plots for plot in side]
        wavelengths = np.array([14, 35, 90]) * rng.uniform(0.7, 1.4, 3)
        directions = rng.uniform(0, 7, 3)
        wave_numbers = 2 * np.pi / wavelengths * [np.cos(directions), np.sin(directions)]
        amplitudes = np.array([0.045, 0.16, 0.55]) * rng.random(3) * rng.random()
        hills = np.column_stack([amplitudes, *wave_numbers, rng.uniform(0, 7, 3)])
        table = np.array(plots, np.float32).T.copy()
        return cls(network, table, rng.uniform(0.01, 0.15), rng.uniform(0, 0.045), hills)

    def to_road_coordinates(self, x: np.ndarray, y: np.ndarray) -> RoadCoordinates:
        """Return the road coordinates of (H, W) float32 points `x`, `y`."""
        radius, nearest = self.road_network.corner_radius, list[np.ndarray]()
        for road_index, road in enumerate(self.road_network.roads):
            longitudinal, lateral = road.to_road_coordinates(x, y)
            index = np.floor(longitudinal / road.plot_length)
            plot_indices = (index.astype(np.int32) % PLOT_COUNT) + PLOT_COUNT * (
                (lateral > 0) + np.int32(2 * road_index)
            )
            plot_offset = longitudinal - index * road.plot_length
            road_distance = np.abs(lateral) - road.half_width - _PlotRows(self.plot_table, plot_indices).bay_width
            if road.start == 0:
                road_distance = np.maximum(road_distance, -3 * longitudinal)
            candidate = [
                road_distance,
                np.full(x.shape, road_index, np.int8),
                longitudinal,
                lateral,
                plot_indices,
                plot_offset,
            ]
            if not nearest:
                nearest, kerb_distance = candidate, road_distance
                continue
            corner_offsets = (np.maximum(radius - kerb_distance, 0), np.maximum(radius - road_distance, 0))
            corner_distance = radius - np.sqrt(
                corner_offsets[0] * corner_offsets[0] + corner_offsets[1] * corner_offsets[1]
            )
            kerb_distance = np.minimum(
                np.minimum(kerb_distance, road_distance), np.where(corner_distance < radius, corner_distance, np.inf)
            )
            is_nearer = road_distance < nearest[0]
            nearest = [
                np.where(is_nearer, new_value, old_value)
                for new_value, old_value in zip(candidate, nearest, strict=True)
            ]
        _, road_indices, longitudinal, lateral, plot_indices, plot_offset = nearest
        plot, main_road = _PlotRows(self.plot_table, plot_indices), self.road_network.roads[0]
        lot_distance, width = kerb_distance - plot.verge_width - plot.pavement_width, plot.driveway_width
        driveway_distance = np.where(width > 0, np.abs(plot_offset - plot.driveway_start - width / 2) - width / 2, 99)
        if main_road.island_half_width:
            island_distance = main_road.island_half_width - np.abs(main_road.to_road_coordinates(x, y)[1])
            kerb_distance = np.where(island_distance > kerb_distance, island_distance, kerb_distance)
        return RoadCoordinates(
            road_indices, longitudinal, lateral, plot, kerb_distance, lot_distance, driveway_distance
        )

    def compute_height(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return self._compute_elevation(x, y) - self._origin_elevation

    @cached_property
    def _origin_elevation(self) -> np.ndarray:
        origin = np.zeros((1, 1), np.float32)
        return self._compute_elevation(origin, origin)

    def _compute_elevation(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        coords = self.to_road_coordinates(x, y)
        plot, lot_distance = coords.plot, coords.lot_distance.clip(0, 25)
        z = -self.camber * (1 + coords.kerb_distance / 3).clip(0, 1) ** 2
        # Kerbs are lowered at driveways, and at random positions for crossings.
        kerb_fraction = np.minimum(
            coords.driveway_distance / _RAMP_LENGTH, 2.2 + 2 * sample_smooth_noise(x, y, 25)
        ).clip(0, 1)
        dropped_height = np.minimum(plot.kerb_height, _MIN_KERB_HEIGHT)
        kerb_rise = (plot.kerb_height - dropped_height) * np.maximum(
            kerb_fraction, coords.kerb_distance.clip(0, 2.5) / 2.5
        )
        z += (dropped_height + kerb_rise) * (coords.kerb_distance / 0.05).clip(0, 1) + self.pavement_slope * (
            coords.kerb_distance - lot_distance
        ).clip(0, 5)
        driveway_falloff = (coords.driveway_distance * 3).clip(0, 1)
        z += (1 - driveway_falloff) * plot.driveway_slope * lot_distance.clip(
            0, 8
        ) + plot.verge_slope * coords.kerb_distance.clip(0, plot.verge_width)
        z += plot.lot_slope * lot_distance + driveway_falloff * plot.step_height * (lot_distance * 8).clip(0, 1)

        material_index = self._select_material(coords)
        bump_height = np.array([material.bump_height for material in self.road_network.materials], np.float32).take(
            material_index
        )
        z += bump_height * (0.5 * sample_smooth_noise(x, y, 0.7) + sample_smooth_noise(x, y, 3) + 1)
        for amplitude, kx, ky, phase in self.hills.tolist():
            angle = kx * x + ky * y
            # Subtract the slope at the origin, with a term that saturates further away.
            z += amplitude * (np.sin(angle + phase) - np.cos(phase).item() * np.tanh(angle))
        return z

    def get_material_index(self, x: np.ndarray, y: np.ndarray) -> np.ndarray:
        """Return each point's int32 index into the road network's materials."""
        coords, all_roads = self.to_road_coordinates(x, y), self.road_network.roads
        half_width = np.array([road.half_width if road.has_markings else np.nan for road in all_roads]).take(
            coords.road_index
        )
        lateral_offset = np.abs(coords.lateral)
        line_mask = (np.abs(lateral_offset - half_width + 0.2) < 0.06) & (coords.kerb_distance > -3)
        dash_mask = (lateral_offset < 0.06) & (coords.longitudinal % 9 < 3) & (half_width > 0)
        return np.where(
            (line_mask | dash_mask) & (coords.kerb_distance < 0), roads.MARKING, self._select_material(coords)
        )

    def _select_material(self, coords: RoadCoordinates) -> np.ndarray:
        plot, all_roads = coords.plot, self.road_network.roads
        half_widths = np.array([road.half_width for road in all_roads], np.float32)
        lateral_offset = np.abs(coords.lateral) - half_widths.take(coords.road_index)
        # At a corner the kerb curves away from the nearest road, and there is no parking bay.
        bay_mask = (
            (lateral_offset > 0) & (coords.kerb_distance > lateral_offset - plot.bay_width - 0.3) & (plot.bay_width > 0)
        )
        zone_masks = [
            (coords.kerb_distance < 0) & bay_mask,
            coords.kerb_distance < 0,
            lateral_offset < -1,
            (coords.kerb_distance < _KERB_WIDTH) & (plot.pavement_width > 0),
            (coords.lot_distance > 0)
            & (coords.driveway_distance < 0)
            & (coords.lot_distance < np.abs(plot.setback) + 9),
            coords.lot_distance > 0,
            (coords.kerb_distance > plot.verge_width) | (coords.driveway_distance < 0),
        ]
        material_indices = [plot.bay_material, roads.ASPHALT + coords.road_index, roads.ISLAND, roads.KERB]
        material_indices += [plot.driveway_material, plot.lot_material, plot.pavement_material]
        return np.select(zone_masks, material_indices, roads.VERGE).astype(np.int32)

    def intersect_rays(self, rays: Rays) -> tuple[np.ndarray, np.ndarray]:
        """Return the (H, W) inverse depth of each ray's hit, and the ground's slope along it."""
        x, y, z = rays.origin.tolist()
        min_range = 0.5 * z / max(-float(rays.z.min()), 0.1)
        sample_ranges = min_range * _SAMPLE_RATIO ** np.arange(
            np.log(_MAX_SAMPLE_RANGE / min_range) / np.log(_SAMPLE_RATIO)
        )
        ranges = np.append(sample_ranges, _HORIZON_RANGE).astype(np.float32)
        heights = self.compute_height(x + rays.x[:, None] * ranges, y + rays.y[:, None] * ranges)
        # The first sample of a column that appears above a ray lies just beyond its hit.
        elevation_slopes = (heights - z) / ranges
        column_offsets = 20.0 * np.arange(len(elevation_slopes))
        running_max = np.maximum.accumulate(elevation_slopes, axis=1).clip(-9, 9) + column_offsets[:, None]
        flat_index = np.searchsorted(running_max.ravel(), column_offsets[:, None] + rays.z).T
        sample_index = flat_index - len(ranges) * np.arange(len(elevation_slopes))
        hit_mask, clipped_index = sample_index < len(ranges), sample_index.clip(1, len(ranges) - 1)
        flat_index += clipped_index - sample_index
        low, high = elevation_slopes.take(flat_index - 1), elevation_slopes.take(flat_index)
        fraction = ((rays.z[:, None] - low) / np.where(high > low, high - low, 1)).clip(0, 1)
        inverse_depth = (1 - fraction) / ranges[clipped_index - 1] + fraction / ranges[clipped_index]
        slope = (heights.take(flat_index) - heights.take(flat_index - 1)) / np.diff(ranges)[clipped_index - 1]
        return inverse_depth * hit_mask, slope
