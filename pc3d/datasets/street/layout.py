"""Placement of houses, fences, vegetation and traffic along the roads of a road network."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np
from numpy.random import Generator

from pc3d.datasets.street import materials as m
from pc3d.datasets.street import objects
from pc3d.datasets.street.ground import Ground
from pc3d.datasets.street.ray_casting import RayHits, cast_rays
from pc3d.datasets.street.roads import PLOT_COUNT, Plot, Road
from pc3d.datasets.street.shapes import WORLD, Frame, Rays, Shape

_RANGE_BEHIND, _RANGE_AHEAD = 60.0, 100.0  # metres of populated road; side roads use the first
_SEGMENT_LENGTH = 4.0  # metres of a fence or hedge that have one base height
_EGO_CLEARANCE = (7.5, 2.3)  # minimum distance of objects from the sensors, in x and in y


@dataclass(frozen=True)
class Street:
    ground: Ground
    shapes: list[Shape]

    def cast_rays(self, rays: Rays) -> RayHits:
        return cast_rays(self.shapes, rays, self.ground)


class _Placement(NamedTuple):
    """An object, built only if all corners of `size` are in `zone`; roads may overlap a zone."""

    frame: Frame
    build_shapes: Callable[[Frame, Generator], Iterator[Shape]]
    zone: Literal["road", "roadside", "lot"] = "lot"
    size: tuple[float, float] = (0, 0)
    seed: int | None = None  # shared by the segments of one fence, so that they match


def build_street(rng: Generator) -> Street:
    ground, placements = Ground.sample_random(rng), list[_Placement]()
    for road in ground.road_network.roads:
        start, stop = (0, _RANGE_BEHIND) if road.start == 0 else (-_RANGE_BEHIND, _RANGE_AHEAD)
        for index in range(int(start // road.plot_length), int(stop // road.plot_length) + 1):
            for is_left in (False, True):
                plot = road.plots[is_left][index % PLOT_COUNT]
                placements += _PlotPopulator(road, is_left, index * road.plot_length, plot, rng).sample_placements()

    corners = [
        [
            placement.frame.make_child(x * placement.size[0], y * placement.size[1]).origin
            for x in (0, 1)
            for y in (0, 1)
        ]
        for placement in placements
    ]
    x, y, _ = np.moveaxis(np.array(corners, np.float32), -1, 0)
    locations, base_heights = (ground.to_road_coordinates(x, y), ground.compute_height(x, y)[:, ::2].min(axis=1))
    zone_masks = {
        "road": locations.kerb_distance < 0,
        "roadside": locations.kerb_distance > 0.2,
        "lot": locations.lot_distance > -0.3,
    }
    clearance_mask = (np.abs(x) > _EGO_CLEARANCE[0]) | (np.abs(y) > _EGO_CLEARANCE[1])
    shapes: list[Shape] = []
    for placement_index, placement in enumerate(placements):
        if (zone_masks[placement.zone][placement_index] & clearance_mask[placement_index]).all():
            object_rng = rng if placement.seed is None else np.random.default_rng(placement.seed)
            shapes += placement.build_shapes(
                placement.frame.make_child(z=float(base_heights[placement_index])), object_rng
            )
    for yaw in np.arange(24) * np.pi / 12:
        forest_frame = WORLD.make_child(yaw=yaw).make_child(rng.uniform(135, 160))
        shapes.append(forest_frame.make_ellipsoid(m.THICKET.sample_variant(rng), 26, rng.uniform(9, 17)))
    return Street(ground, shapes)


@dataclass(frozen=True)
class _PlotPopulator:
    """Samples the objects of one plot, and of the area between it and the road's centre line."""

    road: Road
    left: bool
    start: float
    plot: Plot
    rng: Generator

    def get_kerb_frame(self, x: float, y: float = 0, yaw: float = 0) -> Frame:
        """Return the frame `x` metres along the plot and `y` metres behind the kerb."""
        lateral_offset = self.road.half_width + self.plot.bay_width + y
        return self.road.get_frame(self.start + x, self.left).make_child(y=lateral_offset, yaw=yaw)

    def get_lot_frame(self, x: float, y: float = 0, yaw: float = 0) -> Frame:
        return self.get_kerb_frame(x, self.plot.verge_width + self.plot.pavement_width + y, yaw)

    def sample_positions(self, sample_count: int) -> np.ndarray:
        """Sample x positions along the plot, and discard those in its driveway."""
        x = self.rng.uniform(0, self.road.plot_length, sample_count)
        return x[(x < self.plot.driveway_start) | (x > self.plot.driveway_start + self.plot.driveway_width)]

    def sample_placements(self) -> Iterator[_Placement]:
        yield from self._sample_traffic()
        yield from self._sample_street_furniture()
        yield from self._sample_open_land() if self.plot.setback < 0 else self._sample_built_lot()

    def _sample_traffic(self) -> Iterator[_Placement]:
        rng, bay_width, length = self.rng, self.plot.bay_width, self.road.plot_length
        spacing, yaw, y = (2.7, np.pi / 2, -bay_width / 2) if bay_width > 3 else (5.7, 0, rng.normal(-1, 0.15))
        for x in np.arange(spacing / 2, length - spacing / 2, spacing):
            if rng.random() < (0.45 if bay_width else 0.04):
                frame = self.get_kerb_frame(x, y, yaw + rng.normal(0, 0.03) + np.pi * (rng.random() < 0.5))
                yield _Placement(frame, objects.build_truck if rng.random() < 0.04 else objects.build_car, "road")
        if rng.random() < 0.12:
            lane_frame = self.get_kerb_frame(
                length / 2, -bay_width - min(self.road.half_width / 2, 2), np.pi * self.left
            )
            build_cyclist = partial(objects.build_bicycle, ridden=True)
            yield _Placement(lane_frame, build_cyclist if rng.random() < 0.2 else objects.build_car, "road")

    def _sample_street_furniture(self) -> Iterator[_Placement]:
        rng, plot = self.rng, self.plot
        for build_shapes, rate in ((objects.build_street_light, 0.45), (objects.build_sign, 0.3)):
            for x in self.sample_positions(rng.poisson(rate)):
                y = 0.45 if rng.random() < 0.6 else plot.verge_width + plot.pavement_width + 0.25
                yield _Placement(self.get_kerb_frame(x, y, rng.normal(0, 0.2)), build_shapes, "roadside")
        for x in self.sample_positions(rng.poisson(1.2 * (plot.verge_width > 1))):
            yield _Placement(self.get_kerb_frame(x, 0.6 * plot.verge_width), objects.build_tree, "roadside")
        for build_shapes, rate in ((objects.build_person, 0.2), (objects.build_bicycle, 0.1)):
            for x in self.sample_positions(rng.poisson(rate * bool(plot.pavement_width))):
                frame = self.get_lot_frame(x, -rng.uniform(0.3, plot.pavement_width - 0.3), rng.uniform(0, 7))
                yield _Placement(frame, build_shapes, "roadside")

    def _sample_boundary(self, build_shapes: Callable[..., Iterator[Shape]], y: float) -> Iterator[_Placement]:
        """Yield segments along the lot's front, on both sides of its driveway."""
        plot, seed = self.plot, int(self.rng.integers(2**31))
        for start, stop in (
            (0, plot.driveway_start),
            (plot.driveway_start + plot.driveway_width, self.road.plot_length),
        ):
            segment_count = int(np.ceil((stop - start - 0.8) / _SEGMENT_LENGTH))
            for index in range(segment_count):
                length = (stop - start) / segment_count
                frame = self.get_lot_frame(start + (index + 0.5) * length, y).make_child(-length / 2)
                yield _Placement(frame, partial(build_shapes, length=length), "lot", (length, 0), seed)

    def _sample_built_lot(self) -> Iterator[_Placement]:
        rng, plot = self.rng, self.plot
        frontage = max(plot.driveway_start - 0.5, 6) if plot.setback else self.road.plot_length + 2
        build_building = partial(objects.build_house, frontage=frontage, storeys=int(rng.integers(1, 5)))
        frame = self.get_lot_frame(frontage / 2, plot.setback, rng.normal(0, 0.01 * plot.setback))
        yield _Placement(frame.make_child(-frontage / 2), build_building, size=(frontage, 9))
        if not plot.setback:
            return
        if plot.driveway_width:
            if rng.random() < 0.5:
                build_outbuilding = partial(objects.build_garage, width=plot.driveway_width)
                frame = self.get_lot_frame(plot.driveway_start, plot.setback + rng.uniform(0, 5))
                yield _Placement(frame, build_outbuilding, size=(plot.driveway_width, 6))
            if rng.random() < 0.35:
                yield _Placement(self.get_lot_frame(plot.driveway_start + 1.3, 3, np.pi / 2), objects.build_car)
            if rng.random() < 0.6:
                build_shapes = objects.build_hedge if rng.random() < 0.5 else objects.build_fence
                frame = self.get_lot_frame(plot.driveway_start, 0.1, np.pi / 2)
                yield _Placement(frame, partial(build_shapes, length=plot.setback), size=(plot.setback, 0))
        if rng.random() < 0.42:
            yield from self._sample_boundary(objects.build_fence, 0)
        if rng.random() < 0.45:
            yield from self._sample_boundary(objects.build_hedge, rng.uniform(-0.2, 0.4))
        for x in self.sample_positions(int(rng.integers(8))):
            build_shrub = partial(objects.build_bush, radius=0.3 + 1.7 * rng.random() ** 2)
            yield _Placement(self.get_lot_frame(x, rng.uniform(0.6, plot.setback)), build_shrub)
        for x in self.sample_positions(rng.poisson(plot.setback / 5)):
            yield _Placement(self.get_lot_frame(x, rng.uniform(1, plot.setback)), objects.build_tree)
        yield _Placement(
            self.get_lot_frame(plot.driveway_start, plot.setback + rng.uniform(13, 18)), objects.build_tree
        )

    def _sample_open_land(self) -> Iterator[_Placement]:
        """Yield the objects of a meadow, scrubland or forest."""
        rng, density = self.rng, self.rng.random()
        if rng.random() < 0.25:
            yield from self._sample_boundary(objects.build_fence, rng.uniform(0, 2))
        if rng.random() < 0.2:
            yield from self._sample_boundary(objects.build_hedge, rng.uniform(0, 3))
        for build_shapes, object_count in (
            (objects.build_tree, 3 * density),
            (objects.build_forest_tree, 14 * density**3),
        ):
            for x in self.sample_positions(rng.poisson(object_count)):
                yield _Placement(self.get_lot_frame(x, 1 + 20 * rng.random() ** 1.5), build_shapes)
        for x in self.sample_positions(rng.poisson(12 * density)):
            radius = 0.4 + 2.4 * rng.random() ** 2
            frame = self.get_lot_frame(x, radius + 16 * rng.random() ** 2)
            yield _Placement(frame, partial(objects.build_bush, radius=radius))
