"""Ray casting: the first surface on each ray of a sensor."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pc3d.datasets.street.ground import Ground
from pc3d.datasets.street.materials import Material, compute_window_depth
from pc3d.datasets.street.shapes import Rays, Shape


@dataclass(frozen=True)
class RayHits:
    """The intersections of a ray grid. A miss has material index -1 and undefined geometry.

    Attributes:
        material_index: (H, W) index into `materials`, which are those of `shapes` and then the ground's.
        distance: (H, W) in multiples of the ray's direction vector.
        directions, points, normals: (3, H, W) in world coordinates.
    """

    shapes: Sequence[Shape]
    materials: Sequence[Material]
    material_index: np.ndarray
    distance: np.ndarray
    directions: np.ndarray
    points: np.ndarray
    normals: np.ndarray

    def get_material_values(self, attribute: str) -> np.ndarray:
        """Return `attribute` of each ray's material, as (H, W) or (C, H, W) float32."""
        table = np.array([getattr(material, attribute) for material in self.materials], np.float32)
        return table.T.take(self.material_index, axis=-1)

    def get_labels(self) -> np.ndarray:
        return np.where(self.material_index < 0, 0, self.get_material_values("label")).astype(np.int32)

    def compute_window_depth(self) -> np.ndarray:
        """Return the (H, W) distance in metres inside a window's edge; negative elsewhere."""
        depth = np.full(self.material_index.shape, -1, np.float32)
        facade_mask = (self.get_material_values("window_fraction") > 0) & (np.abs(self.normals[2]) < 0.1)
        corners = np.array([shape.corners[0] for shape in self.shapes])
        x, y, z = self.points[:, facade_mask] - corners[self.material_index[facade_mask]].T
        facade_x = x * self.normals[1][facade_mask] - y * self.normals[0][facade_mask]
        depth[facade_mask] = compute_window_depth(facade_x, z, self.get_material_values("window_fraction")[facade_mask])
        return depth


def cast_rays(shapes: Sequence[Shape], rays: Rays, ground: Ground | None = None) -> RayHits:
    """Intersect each shape, nearest first, with the block of `rays` that its bounds cover."""
    height, width = len(rays.z), len(rays.x)
    inverse_depth = np.zeros((height, width), np.float32)
    material_index = np.full((height, width), -1, np.int32)
    normals = np.zeros((3, height, width), np.float32)
    origin, materials = rays.origin[:, None], [shape.material for shape in shapes]
    directions = rays.get_directions(*np.ogrid[:height, :width])
    grid_origin = origin[..., None].astype(np.float32)
    if ground is not None:
        inverse_depth, slope = ground.intersect_rays(rays)
        x, y, _ = grid_origin + directions / np.where(inverse_depth > 0, inverse_depth, 1)
        material_index = np.where(inverse_depth > 0, len(shapes) + ground.get_material_index(x, y), material_index)
        normals = np.stack([-slope * rays.x, -slope * rays.y, np.ones_like(slope)])
        normals /= np.linalg.norm(normals, axis=0)
        materials += ground.road_network.materials

    for index, rows, columns, max_inverse_depth in _find_ray_blocks(shapes, rays):
        depth_buffer = inverse_depth[rows, columns]
        if depth_buffer.min() > max_inverse_depth:
            continue
        shape = shapes[index]
        block_rays = Rays(rays.origin, rays.x[columns], rays.y[columns], rays.z[rows])
        for shape_inverse_depth in shape.intersect_rays(block_rays):
            row, column = np.nonzero(shape_inverse_depth > depth_buffer)
            hit_inverse_depth = shape_inverse_depth[row, column]
            points = origin + block_rays.get_directions(row, column) / hit_inverse_depth
            if shape.material.is_solid is not None:
                solid_mask = shape.material.is_solid(points)
                row = row[solid_mask]
                column = column[solid_mask]
                hit_inverse_depth = hit_inverse_depth[solid_mask]
                points = points[:, solid_mask]
            depth_buffer[row, column] = hit_inverse_depth
            material_index[rows, columns][row, column] = index
            normals[:, rows, columns][:, row, column] = shape.compute_normals(points)

    distance = 1 / np.where(material_index < 0, 1, inverse_depth)
    points = grid_origin + directions * distance
    return RayHits(shapes, materials, material_index, distance, directions, points, normals)


def _find_ray_blocks(shapes: Sequence[Shape], rays: Rays) -> list[tuple[int, slice, slice, float]]:
    """Return each shape's index, ray rows, ray columns and maximum inverse depth, nearest first."""
    low = np.array([shape.corners.min(axis=0) for shape in shapes]) - rays.origin
    high = np.array([shape.corners.max(axis=0) for shape in shapes]) - rays.origin

    # Slab test in the x-y plane: the interval of each column's ray within each shape's bounds.
    with np.errstate(divide="ignore"):
        inverse_direction = 1 / np.stack([rays.x, rays.y])
    t_low, t_high = (bound[:, :2, None].astype(np.float32) * inverse_direction for bound in (low, high))
    t_enter = np.minimum(t_low, t_high).max(axis=1).clip(min=1e-3)
    t_exit = np.maximum(t_low, t_high).min(axis=1)
    column_mask = t_enter <= t_exit
    t_near = t_enter.min(axis=1, where=column_mask, initial=np.inf)
    t_far = t_exit.max(axis=1, where=column_mask, initial=1e-3)

    min_slope = np.minimum(low[:, 2] / t_near, low[:, 2] / t_far)[:, None]
    max_slope = np.maximum(high[:, 2] / t_near, high[:, 2] / t_far)[:, None]
    row_mask = (rays.z >= min_slope) & (rays.z <= max_slope)
    return [
        (index, rows, columns, 1 / t_near[index])
        for index in np.argsort(t_near)[: np.isfinite(t_near).sum()].tolist()
        for rows in _find_true_runs(row_mask[index])
        for columns in _find_true_runs(column_mask[index])
    ]


def _find_true_runs(mask: np.ndarray) -> list[slice]:
    """Return the runs of True in `mask`: two if a shape crosses the 360-degree seam."""
    return [slice(*run.span()) for run in re.finditer(b"\x01+", mask.tobytes())]
