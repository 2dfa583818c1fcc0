"""The built-in deformations, a coordinate at a time.

They use only +, −, ×, sin, cos and exp, so the same lines run on tensors and on the verifier's derivative bounds.
"""

from typing import Any

Value = Any
Point = tuple[Value, Value, Value]


def _turn(u: Value, v: Value, angle: Value) -> tuple[Value, Value]:
    cos, sin = angle.cos(), angle.sin()
    return cos * u - sin * v, sin * u + cos * v


def rotation_x(x: Value, y: Value, z: Value, angle: Value) -> Point:
    return x, *_turn(y, z, angle)


def rotation_y(x: Value, y: Value, z: Value, angle: Value) -> Point:
    z, x = _turn(z, x, angle)
    return x, y, z


def rotation_z(x: Value, y: Value, z: Value, angle: Value) -> Point:
    return *_turn(x, y, angle), z


def rotation_xz(x: Value, y: Value, z: Value, alpha: Value, gamma: Value) -> Point:
    return rotation_z(*rotation_x(x, y, z, alpha), gamma)


def rotation_xyz(x: Value, y: Value, z: Value, alpha: Value, beta: Value, gamma: Value) -> Point:
    return rotation_z(*rotation_y(*rotation_x(x, y, z, alpha), beta), gamma)


def translation(x: Value, y: Value, z: Value, tx: Value, ty: Value, tz: Value) -> Point:
    return x + tx, y + ty, z + tz


def scaling(x: Value, y: Value, z: Value, log_factor: Value) -> Point:
    factor = log_factor.exp()
    return factor * x, factor * y, factor * z


def shearing(x: Value, y: Value, z: Value, a: Value, b: Value) -> Point:
    return x + a * z, y + b * z, z


def twisting(x: Value, y: Value, z: Value, gamma: Value) -> Point:
    return rotation_z(x, y, z, gamma * z)


def taper_slope(a: Value, b: Value) -> Value:
    return 0.5 * a * a + b


def tapering(x: Value, y: Value, z: Value, a: Value, b: Value) -> Point:
    scale = 1 + taper_slope(a, b) * z
    return scale * x, scale * y, z


def affine_nt(x: Value, y: Value, z: Value, *a: Value) -> Point:
    """(I + A) p, with A row by row."""
    return (
        (1 + a[0]) * x + a[1] * y + a[2] * z,
        a[3] * x + (1 + a[4]) * y + a[5] * z,
        a[6] * x + a[7] * y + (1 + a[8]) * z,
    )


def affine(x: Value, y: Value, z: Value, *a: Value) -> Point:
    """(I + A) p + t: A row by row, then t."""
    return translation(*affine_nt(x, y, z, *a[:9]), *a[9:])
