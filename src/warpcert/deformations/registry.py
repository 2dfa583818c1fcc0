"""The built-in deformations, each with its noises and their σ grids."""

import math
from collections.abc import Collection
from functools import partial

from warpcert.deformations import geometry
from warpcert.deformations.deformation import Alone, AsPart, Deformation, compose
from warpcert.errors import WarpcertError, look_up
from warpcert.naming import import_object, names_code


def _steps(first: float, last: float, step: float, unit: float = 1.0) -> tuple[float, ...]:
    return tuple(round(first + count * step, 6) * unit for count in range(round((last - first) / step) + 1))


_TILTS = _steps(0.01, 0.1, 0.01, math.pi) + _steps(0.15, 0.4, 0.05, math.pi)
_TURNS = _steps(0.05, 1, 0.05, math.pi)
_EULER = tuple(sorted(_steps(0.025, 0.3, 0.025, math.pi) + _steps(0.0625, 0.1125, 0.025, math.pi)))
_ANY_AXIS = Alone("quaternion", (0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.6, 1.0))
_POINT_NOISE = _steps(0.01, 0.13, 0.01)
_MATRIX = tuple(f"A{row}{column}" for row in "xyz" for column in "xyz")
_SHIFT = ("tx", "ty", "tz")
#: These keep z and multiply x + iy by a function of z, so they commute.
_VERTICAL = frozenset({"vertical"})
#: A rotation leaves the law of these noises as it is, since they are the same in every direction.
_RIGID = frozenset({"rigid"})
_SIMILAR = frozenset({"similar"})

_linear = partial(Deformation, needs_no_frame=True)
_one_axis = partial(_linear, parameters=("angle",), unit="rad", rotation=True, additive=True)
_tilt = partial(
    _one_axis,
    noise=Alone("circular", _TILTS),
    paper_noise=Alone("uniform", _TILTS),
    as_part=AsPart("gaussian", 0.2, "rotation", _RIGID | _SIMILAR),
)
_any_axis = partial(
    _linear,
    unit="rad",
    rotation=True,
    noise=_ANY_AXIS,
    as_part=AsPart("quaternion", 0.1, "rotation", _RIGID | _SIMILAR),
)
_shift = partial(_linear, geometry=geometry.translation, parameters=_SHIFT, unit="length", additive=True)
_affine = partial(
    _linear,
    noise=Alone("affine-gaussian", (*_steps(0.02, 0.16, 0.02), 0.2, 0.25)),
    paper_noise=Alone("gaussian", _steps(0.01, 0.15, 0.01)),
)

_ALL = (
    _tilt("rotation-x", geometry.rotation_x),
    _tilt("rotation-y", geometry.rotation_y),
    _one_axis(
        "rotation-z",
        geometry.rotation_z,
        noise=Alone("circular", _TURNS),
        paper_noise=Alone("uniform", _TURNS),
        as_part=AsPart("gaussian", 0.6, "rotation", _VERTICAL | _RIGID | _SIMILAR),
    ),
    _any_axis(
        "rotation-xz",
        geometry.rotation_xz,
        ("alpha", "gamma"),
        paper_noise=Alone("uniform", _steps(0.025, 0.5, 0.025, math.pi)),
    ),
    _any_axis("rotation-xyz", geometry.rotation_xyz, ("alpha", "beta", "gamma"), paper_noise=Alone("uniform", _EULER)),
    _shift(
        "translation",
        noise=Alone("gaussian", _steps(0.05, 0.8, 0.05)),
        as_part=AsPart("gaussian", 0.1, "shift", _RIGID),
        undone=3,
    ),
    _linear(
        "scaling",
        geometry.scaling,
        ("log_factor",),
        measure="as the logarithm of its factor",
        additive=True,
        noise=Alone("gaussian", _steps(0.05, 0.5, 0.05)),
        as_part=AsPart("gaussian", 0.1, "scale", _SIMILAR),
        undone=1,
    ),
    _linear("shearing", geometry.shearing, ("a", "b"), additive=True, noise=Alone("gaussian", _steps(0.05, 0.5, 0.05))),
    Deformation(
        "twisting",
        geometry.twisting,
        ("gamma",),
        unit="rad",
        measure="per unit of height",
        additive=True,
        noise=Alone("gaussian", _steps(0.2, 1.3, 0.1)),
        as_part=AsPart("gaussian", 0.6, "twist", _VERTICAL),
    ),
    Deformation(
        "tapering",
        geometry.tapering,
        ("a", "b"),
        noise=Alone("log-profile", (*_steps(0.05, 0.4, 0.05), 0.5, 0.6)),
        paper_noise=Alone("gaussian", _steps(0.05, 0.7, 0.05)),
        as_part=AsPart("log-profile", 0.2, "taper", _VERTICAL),
    ),
    _affine("affine-nt", geometry.affine_nt, _MATRIX),
    _affine("affine", geometry.affine, _MATRIX + _SHIFT, undone=3),
    _shift(
        "gaussian-noise",
        per_point=True,
        noise=Alone("point-gaussian", _POINT_NOISE),
        as_part=AsPart("point-gaussian", 0.03, "points", _RIGID),
    ),
    _shift(
        "jitter", per_point=True, noise=Alone("jitter", _POINT_NOISE), as_part=AsPart("jitter", 0.03, "points", _RIGID)
    ),
)
DEFORMATIONS = {deformation.name: deformation for deformation in _ALL}
#: What 3DeformRS calls them.
PAPER_NAMES = {
    "rotation-x": "RotationX",
    "rotation-y": "RotationY",
    "rotation-z": "RotationZ",
    "rotation-xz": "RotationXZ",
    "rotation-xyz": "RotationXYZ",
    "translation": "Translation",
    "shearing": "Shearing",
    "twisting": "Twisting",
    "tapering": "Tapering",
    "affine-nt": "AffineNoTranslation",
    "affine": "Affine",
    "gaussian-noise": "GaussianNoise",
}
_ALIASES = {alias.lower(): name for name, alias in PAPER_NAMES.items()}


def deformation_for(name: str | Deformation) -> Deformation:
    """Find a deformation.

    Args:
        name: A built-in one's name, a composition `a+b`, or your own as `package.module:name`.
            A `Deformation` is returned as it is.
    """
    if isinstance(name, Deformation):
        return name
    if "+" in name:
        return compose([deformation_for(part.strip()) for part in name.split("+")])
    if names_code(name):
        found = import_object(name)
        if not isinstance(found, Deformation):
            raise WarpcertError(f"{name} is not a deformation; make one with warpcert.define_deformation")
        return found
    key = name.strip().lower().replace("_", "-")
    return look_up("deformation", _ALIASES.get(key, key), DEFORMATIONS)


def known_deformation(name: str, among: Collection[str] = DEFORMATIONS) -> Deformation | None:
    """Only a built-in one: a name in a stored file must never cause an import."""
    return deformation_for(name) if set(name.split("+")) <= set(among) else None


def is_built_in(deformation: Deformation) -> bool:
    """What these declare is proved. What a user's declares is checked numerically, or not believed."""
    return all(DEFORMATIONS.get(part.name) == part for part in deformation.components)
