"""Builders of street objects. Each yields shapes that stand on the ground at a frame's origin."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.random import Generator

from pc3d.datasets.street import materials as m
from pc3d.datasets.street.shapes import Frame, Shape, make_polygon

_BICYCLIST_LABEL = 31


def build_car(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a saloon, hatchback or estate car, facing along x."""
    paint, glass = m.PAINT.sample_variant(rng, m.PAINTS), m.GLASS.sample_variant(rng)
    x_max, y_max = rng.uniform(1.9, 2.35), rng.uniform(0.83, 0.92)
    height = 1.38 + 0.6 * rng.random() ** 2.5
    belt_z, boot_length = 0.63 * height, rng.choice([0.06, 0.12, 0.65])

    # A long narrow prism inside a short wide one rounds the corners.
    for front_x, y_half in ((x_max, y_max - 0.2), (x_max - 0.08, y_max - 0.07), (x_max - 0.25, y_max)):
        front = [(front_x - 0.1, 0.22), (front_x, 0.4), (front_x - 0.04, 0.62), (front_x - 0.3, belt_z - 0.14)]
        back = [(0.12 - front_x, belt_z), (-front_x, 0.6), (0.08 - front_x, 0.26)]
        yield frame.make_prism(paint, [*front, (0.45 * x_max, belt_z), *back], (-y_half, y_half), "y")

    rear_x, windscreen_x, y_half = boot_length + 0.1 - x_max, 0.48 * x_max, y_max - 0.12
    roof_span = (rear_x + 0.3 + 0.5 * boot_length, windscreen_x - 0.75)
    cabin = [(rear_x, belt_z), (windscreen_x, belt_z), (roof_span[1], height - 0.05), (roof_span[0], height - 0.05)]
    yield frame.make_prism(glass, cabin, (-y_half, y_half), "y")
    section = [(-y_half, height - 0.09), (y_half, height - 0.09), (y_half - 0.14, height), (0.14 - y_half, height)]
    yield frame.make_prism(paint, section, (roof_span[0] - 0.06, roof_span[1] + 0.08), "x")
    for pillar_x in (roof_span[0] + 0.05, -0.25):
        yield frame.make_box(
            paint, (pillar_x, pillar_x + 0.14), (-y_half - 0.01, y_half + 0.01), (belt_z, height - 0.09)
        )

    for side_frame in (frame, frame.mirror_y()):
        for axle_x in (-0.6 * x_max, 0.62 * x_max):
            yield side_frame.make_prism(m.TYRE, make_polygon(0.32, axle_x, 0.31, 12), (y_max - 0.2, y_max + 0.01), "y")
        yield side_frame.make_box(m.LAMP, (-x_max, 0.2 - x_max), (y_max - 0.45, y_max - 0.1), (0.66, 0.8))
    yield frame.make_box(m.PLATE, (-x_max - 0.01, x_max + 0.01), (-0.26, 0.26), (0.44, 0.55))


def build_truck(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a cab and a cargo box, facing along x and no longer than a parking space."""
    paint, tyre = m.LORRY.sample_variant(rng), replace(m.TYRE, label=m.LORRY.label)
    x_max, y_max, height = rng.uniform(2.5, 2.9), rng.uniform(0.95, 1.1), rng.uniform(2.5, 3.4)
    yield frame.make_box(paint, (-x_max, x_max - 1.7), (-y_max, y_max), (0.85, height))
    cab = [(x_max - 1.6, 0.4), (x_max, 0.4), (x_max, 1.3), (x_max - 0.45, 2.2), (x_max - 1.6, 2.2)]
    yield frame.make_prism(paint, cab, (0.1 - y_max, y_max - 0.1), "y")
    for axle_x in (-0.55 * x_max, x_max - 0.9):
        yield frame.make_prism(tyre, make_polygon(0.42, axle_x, 0.41, 12), (-y_max, y_max), "y")


def build_bicycle(frame: Frame, rng: Generator, ridden: bool = False) -> Iterator[Shape]:
    """Yield a bicycle facing along x. If `ridden`, it and its rider are labelled bicyclist."""
    label = _BICYCLIST_LABEL if ridden else m.FRAME.label
    frame_material, spokes = (replace(material, label=label) for material in (m.FRAME.sample_variant(rng), m.SPOKES))
    for axle_x in (-0.53, 0.53):
        yield frame.make_prism(spokes, make_polygon(0.34, axle_x, 0.34, 12), (-0.02, 0.02), "y")
    yield frame.make_prism(spokes, [(-0.1, 0.3), (0.45, 0.85), (-0.3, 0.85)], (-0.03, 0.03), "y")
    yield frame.make_box(frame_material, (0.38, 0.44), (-0.28, 0.28), (0.97, 1.03))
    yield frame.make_box(frame_material, (-0.42, -0.16), (-0.08, 0.08), (0.88, 0.95))
    if ridden:
        for shape in build_person(frame.make_child(-0.15, z=0.12), rng):
            yield replace(shape, material=replace(shape.material, label=label))


def build_person(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a person walking along x."""
    height, stride = rng.uniform(1.55, 1.9), rng.uniform(0, 0.25)
    coat, trousers = (m.CLOTH.sample_variant(rng, m.CLOTHES), m.CLOTH.sample_variant(rng, m.CLOTHES[:2]))
    for side_frame, foot_x in ((frame, stride), (frame.mirror_y(), -stride)):
        leg = [(foot_x - 0.06, 0), (foot_x + 0.06, 0), (0.1, 0.55 * height), (-0.1, 0.55 * height)]
        yield side_frame.make_prism(trousers, leg, (0.02, 0.17), "y")
        yield side_frame.make_child(-foot_x / 3, 0.23, 0.64 * height).make_ellipsoid(coat, 0.06, 0.19 * height)
        yield side_frame.make_child(0, 0.06, 0.67 * height).make_ellipsoid(coat, 0.15, 0.21 * height)
    yield frame.make_child(z=height - 0.12).make_ellipsoid(m.SKIN, 0.095, 0.125)


def build_tree(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a trunk and a crown of overlapping, partly transparent ellipsoids."""
    radius, clearance = rng.uniform(1.0, 3.8), rng.uniform(1.2, 4.0)
    half_height = radius * rng.uniform(0.8, 1.7)
    yield from _build_stem(frame, rng, 0.04 + radius * rng.uniform(0.03, 0.1), clearance + 0.3 * half_height)
    leaves = _sample_foliage(rng)
    crown_frame = frame.make_child(z=clearance + half_height)
    yield crown_frame.make_ellipsoid(leaves, 0.75 * radius, 0.9 * half_height)
    for yaw in np.arange(6) * 1.05 + rng.uniform(0, 1, 6):
        branch_frame = crown_frame.make_child(yaw=yaw).make_child(
            0.55 * radius, 0, half_height * rng.uniform(-0.55, 0.45)
        )
        cluster_radius = radius * rng.uniform(0.4, 0.62)
        yield branch_frame.make_ellipsoid(leaves, cluster_radius, 0.85 * cluster_radius)


def build_bush(frame: Frame, rng: Generator, radius: float) -> Iterator[Shape]:
    half_height = radius * rng.uniform(0.6, 1.8)
    centre_frame = frame.make_child(z=0.6 * half_height)
    yield centre_frame.make_ellipsoid(m.THICKET.sample_variant(rng), 0.8 * radius, 0.8 * half_height)
    leaves = _sample_foliage(rng)
    yield centre_frame.make_ellipsoid(leaves, radius, half_height)
    for offset, scale in zip(rng.uniform(-0.7, 0.7, (3, 3)), rng.uniform(0.3, 0.7, 3), strict=True):
        yield centre_frame.make_child(*offset * radius).make_ellipsoid(leaves, scale * radius, 1.2 * scale * radius)


def build_forest_tree(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a forest tree with a high crown."""
    height = rng.uniform(5, 10)
    yield from _build_stem(frame, rng, 0.05 + 0.3 * rng.random() ** 2, height)
    yield frame.make_child(z=height + 1).make_ellipsoid(_sample_foliage(rng), rng.uniform(1.5, 3), rng.uniform(2, 4))


def _build_stem(frame: Frame, rng: Generator, radius: float, height: float) -> Iterator[Shape]:
    """Yield a tilted, bent trunk, and branches that are labelled vegetation."""
    bark, bend_height = m.BARK.sample_variant(rng), height * rng.uniform(0.3, 0.7)
    lower_frame = frame.make_child(yaw=rng.uniform(0, 7)).rotate_x(rng.normal(0, 0.06))
    upper_frame = lower_frame.make_child(z=bend_height, yaw=rng.uniform(0, 7)).rotate_x(rng.normal(0, 0.07))
    yield lower_frame.make_prism(bark, make_polygon(radius), (-0.5, bend_height + 0.05))
    yield upper_frame.make_prism(bark, make_polygon(0.88 * radius), (0, height - bend_height))
    for yaw in rng.uniform(0, 7, rng.integers(4)):
        branch_frame = upper_frame.make_child(z=height - bend_height - 0.3, yaw=yaw).rotate_x(rng.uniform(0.2, 1))
        yield branch_frame.make_prism(replace(bark, label=m.LEAVES.label), make_polygon(0.4 * radius), (0, 2))


def _sample_foliage(rng: Generator) -> m.Material:
    return (m.TWIGS if rng.random() < 0.35 else m.LEAVES).sample_variant(rng, m.FOLIAGE)


def build_hedge(frame: Frame, rng: Generator, length: float) -> Iterator[Shape]:
    """Yield a clipped hedge along x, at positive y."""
    height, depth, inset = 0.7 + 2.6 * rng.random() ** 1.5, *rng.uniform((0.7, 0.1), (1.5, 0.3))
    core, leaves = m.THICKET.sample_variant(rng), m.LEAVES.sample_variant(rng, m.FOLIAGE)
    yield frame.make_box(core, (0.05, length - 0.05), (inset, depth - 0.2), (-0.2, height - 0.2))
    section = [(0.1, 0), (depth, 0), (depth, height - 0.3), (depth / 2, height), (0.1, height - 0.2)]
    yield frame.make_prism(leaves, section, (0, length), "x")
    for x in rng.uniform(0, length, int(length * rng.random() ** 2)):
        yield frame.make_child(x, depth / 2, 0.6 * height).make_ellipsoid(
            leaves, 0.6 * depth, height * rng.uniform(0.4, 0.6)
        )


def build_fence(frame: Frame, rng: Generator, length: float) -> Iterator[Shape]:
    """Yield a garden wall along x, or slats or wire mesh on a low wall."""
    height, wall = 0.5 + 1.8 * rng.random() ** 1.4, m.WALL.sample_variant(rng)
    if rng.random() < 0.35:
        yield frame.make_box(wall, (0, length), (0, 0.22), (-0.2, height))
        return
    slats = (m.MESH if rng.random() < 0.35 else m.FENCE).sample_variant(rng, m.FENCES)
    yield frame.make_box(wall, (0, length), (0, 0.2), (-0.2, rng.uniform(0, 0.5) * height))
    for x in rng.uniform(0, length, rng.poisson(length * rng.random() ** 3)):  # overgrowth
        yield frame.make_child(x, 0.35, height * rng.random()).make_ellipsoid(
            _sample_foliage(rng), 0.45, rng.uniform(0.3, 0.7)
        )
    yield frame.make_box(slats, (0, length), (0.08, 0.11), (0, height))
    for x in np.linspace(0, length - 0.1, int(length / 2.5) + 2):
        yield frame.make_box(replace(slats, is_solid=None), (x, x + 0.1), (0.04, 0.15), (0, height + 0.08))


def build_garage(frame: Frame, rng: Generator, width: float) -> Iterator[Shape]:
    plaster, height = m.PLASTER.sample_variant(rng, m.FACADES), rng.uniform(2.3, 3.2)
    yield frame.make_box(plaster, (0, width), (0.15, 6), (-0.8, height))
    yield frame.make_box(plaster, (-0.1, width + 0.1), (0, 6.1), (height - 0.4, height + 0.05))


def build_house(frame: Frame, rng: Generator, frontage: float, storeys: int) -> Iterator[Shape]:
    """Yield a house with a pitched or flat roof, with its front along x."""
    width, depth = m.BAY * max(frontage // m.BAY, 2), m.BAY * rng.integers(3, 5)
    eaves_z = storeys * m.STOREY
    wall, roof_material = (m.FACADE.sample_variant(rng, m.FACADES), m.ROOF.sample_variant(rng, m.ROOFS))
    facade, floor_z = (replace(wall, window_fraction=max(rng.uniform(-0.3, 1), 0)), rng.uniform(-0.3, 1.1))
    plinth, margin = (m.PLASTER.sample_variant(rng), 0.04) if rng.random() < 0.4 else (wall, 0.001)
    eaves_z += floor_z
    yield frame.make_box(facade, (0, width), (0, depth), (floor_z, eaves_z))
    yield frame.make_box(plinth, (-margin, width + margin), (-margin, depth + margin), (-1.5, floor_z + 0.1))
    door_x = m.BAY * (rng.integers(round(width / m.BAY)) + 0.5)
    if rng.random() < 0.6:
        yield frame.make_box(roof_material, (door_x - 0.66, door_x + 0.66), (-0.07, 0), (0, 2.45))
    if rng.random() < 0.35:  # a porch or a bay
        start = rng.uniform(0, width - 3)
        yield frame.make_box(wall, (start, start + 3), (-rng.uniform(0.3, 1.2), 0), (-1.0, 0.9 * eaves_z))
    for x in rng.uniform(0, width, rng.poisson(rng.uniform(0, 6))):  # pipes, piers, sills and steps
        trim_width, height = (rng.uniform(0.1, 0.6), eaves_z) if rng.random() < 0.6 else (1.5, 1)
        yield frame.make_box(
            m.PLASTER.sample_variant(rng), (x, x + trim_width), (-rng.uniform(0.05, 0.4), 0), (0, height)
        )
    if storeys > 1 and rng.random() < 0.4:
        yield frame.make_box(wall, (door_x - 1.4, door_x + 1.4), (-1.0, 0), (m.STOREY, m.STOREY + 1))
    if rng.random() < 0.2:
        yield frame.make_box(wall, (-0.2, width + 0.2), (-0.2, depth + 0.2), (eaves_z, eaves_z + 0.4))
        return
    ridge_z = eaves_z + depth * rng.uniform(0.25, 0.45)
    roof_outline = [(-0.45, eaves_z), (depth + 0.45, eaves_z), (depth / 2, ridge_z + 0.3)]
    yield frame.make_prism(roof_material, roof_outline, (0.01, width - 0.01), "x")
    yield frame.make_prism(wall, [(0, eaves_z), (depth, eaves_z), (depth / 2, ridge_z)], (0, width), "x")


def build_street_light(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a mast with an arm that extends towards negative y."""
    height, metal = rng.uniform(4.5, 8), m.METAL.sample_variant(rng)
    yield frame.make_prism(metal, make_polygon(rng.uniform(0.04, 0.12)), (0, height))
    yield frame.make_box(metal, (-0.07, 0.07), (-rng.uniform(0.5, 1.6), 0.05), (height, height + 0.1))


def build_sign(frame: Frame, rng: Generator) -> Iterator[Shape]:
    """Yield a triangular, square or round plate on a post, facing along x."""
    height, radius = rng.uniform(2.2, 2.8), rng.uniform(0.32, 0.45)
    yield frame.make_prism(m.METAL.sample_variant(rng), make_polygon(0.04), (0, height))
    outline = make_polygon(radius, 0, height, int(rng.choice([3, 4, 12])))
    yield frame.make_prism(m.SIGN.sample_variant(rng, m.SIGNS), outline, (-0.05, 0.05), "x")
