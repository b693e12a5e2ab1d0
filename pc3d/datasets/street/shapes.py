"""The two solids that a street is built from, and their intersections with rays.

Hits are inverse depths along a ray: 0 is a miss, the maximum is the nearest, and for a plane the
value is the sum of a row term and a column term, with no division.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pc3d.datasets.street.materials import Material

Span = tuple[float, float]
Outline = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class Rays:
    """A grid of rays from a horizontal sensor. Each column has an x and a y, each row a z.

    Attributes:
        origin: (3,).
        x, y: (W,) float32, one for each column.
        z: (H,) float32, one for each row.
    """

    origin: np.ndarray
    x: np.ndarray
    y: np.ndarray
    z: np.ndarray

    def get_directions(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        """Return the (3, ...) directions at `rows` and `columns`, which broadcast."""
        return np.stack(np.broadcast_arrays(self.x[columns], self.y[columns], self.z[rows]))


@dataclass(frozen=True)
class Prism:
    """A convex solid: all points with `planes @ point <= offsets`."""

    material: Material
    corners: np.ndarray
    planes: np.ndarray
    offsets: np.ndarray

    def intersect_rays(self, rays: Rays) -> Iterator[np.ndarray]:
        """Yield the (H, W) inverse depth at which each ray enters."""
        plane_distances = self.offsets - self.planes @ rays.origin
        x, y, z = (self.planes / np.where(plane_distances == 0, 1e-9, plane_distances)[:, None]).T.astype(np.float32)
        column_terms = x[:, None] * rays.x + y[:, None] * rays.y
        inverse_depth = column_terms[:, None, :] + (z[:, None] * rays.z)[:, :, None]
        if (plane_distances < 0).any():
            entry = inverse_depth[plane_distances < 0].min(axis=0)
            yield entry * (entry > inverse_depth[plane_distances >= 0].max(axis=0, initial=0))

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        """Return the (3, N) unit normals at (3, N) `points` on the surface."""
        return self.planes.T[:, (self.planes @ points - self.offsets[:, None]).argmax(axis=0)]


@dataclass(frozen=True)
class Ellipsoid:
    """An axis-aligned ellipsoid. `corners` samples its surface."""

    material: Material
    corners: np.ndarray
    centre: np.ndarray
    radii: np.ndarray

    def intersect_rays(self, rays: Rays) -> Iterator[np.ndarray]:
        """Yield the (H, W) inverse depth of the near side, then of the far side if it has gaps."""
        scaled_origin = (rays.origin - self.centre) / self.radii
        x, y, z = rays.x / self.radii[0], rays.y / self.radii[1], rays.z / self.radii[2]
        minus_half_b = -(scaled_origin[0] * x + scaled_origin[1] * y) - (scaled_origin[2] * z)[:, None]
        c = scaled_origin @ scaled_origin - 1
        discriminant = minus_half_b**2 - c * (x * x + y * y + (z * z)[:, None])
        root = np.sqrt(discriminant.clip(min=0))
        yield (minus_half_b + root) * (discriminant > 0) / c
        if self.material.is_solid is not None:
            yield (minus_half_b - root) * (discriminant > 0) / c

    def compute_normals(self, points: np.ndarray) -> np.ndarray:
        """Return the (3, N) unit normals at (3, N) `points` on the surface."""
        gradient = (points - self.centre[:, None]) / self.radii[:, None] ** 2
        return gradient / np.sqrt((gradient * gradient).sum(axis=0))


Shape = Prism | Ellipsoid


def make_polygon(radius: float, x: float = 0.0, y: float = 0.0, side_count: int = 8) -> Outline:
    """Return a regular polygon with a vertex at the top."""
    angles = np.pi / 2 + np.arange(side_count) * 2 * np.pi / side_count
    return list(zip(x + radius * np.cos(angles), y + radius * np.sin(angles), strict=True))


# Three great circles: they share the unit sphere's bounds, and nearly its shadow.
_UNIT_SPHERE_POINTS = np.concatenate([np.insert(np.array(make_polygon(1.0)), axis, 0, axis=1) for axis in range(3)])


@dataclass(frozen=True)
class Frame:
    """A local coordinate frame: x forward, y to the left (to the right if mirrored), z up."""

    origin: np.ndarray
    axes: np.ndarray

    def make_child(self, x: float = 0.0, y: float = 0.0, z: float = 0.0, yaw: float = 0.0) -> Frame:
        """Return this frame translated, and then rotated about z."""
        cos, sin = np.cos(yaw), np.sin(yaw)
        rotation = np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
        return Frame(self.origin + np.array([x, y, z]) @ self.axes, rotation @ self.axes)

    def rotate_x(self, angle: float) -> Frame:
        """Return this frame rotated about x by `angle` radians."""
        cos, sin = np.cos(angle), np.sin(angle)
        return Frame(self.origin, np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ self.axes)

    def mirror_y(self) -> Frame:
        return Frame(self.origin, self.axes * [[1], [-1], [1]])

    def make_box(self, material: Material, x: Span, y: Span, z: Span) -> Prism:
        return self.make_prism(material, [(x[0], y[0]), (x[1], y[0]), (x[1], y[1]), (x[0], y[1])], z)

    def make_prism(self, material: Material, outline: Outline, span: Span, axis: str = "z") -> Prism:
        """Return the extrusion of a convex, anticlockwise `outline` over `span` along `axis`."""
        vertices = np.array(outline)
        vertex_count = len(vertices)
        edges = np.concatenate([vertices[1:], vertices[:1]]) - vertices
        planes = np.zeros((vertex_count + 2, 3))
        planes[:vertex_count, :2] = edges[:, ::-1] * (1, -1) / np.hypot(*edges.T)[:, None]
        planes[vertex_count:, 2] = -1, 1
        corners = np.empty((2, vertex_count, 3))
        corners[..., :2], corners[..., 2] = vertices, np.array(span)[:, None]

        axes = self.axes[{"x": [1, 2, 0], "y": [0, 2, 1], "z": [0, 1, 2]}[axis]]
        corners, planes = self.origin + corners.reshape(-1, 3) @ axes, planes @ axes
        return Prism(material, corners, planes, (planes @ corners.T).max(axis=1))

    def make_ellipsoid(self, material: Material, radius: float, half_height: float) -> Ellipsoid:
        radii = np.array([radius, radius, half_height])
        return Ellipsoid(material, self.origin + _UNIT_SPHERE_POINTS * radii, self.origin, radii)


WORLD = Frame(np.zeros(3), np.eye(3))
