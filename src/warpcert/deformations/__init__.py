"""The registry of deformations."""

import inspect

from warpcert.deformations import geometry
from warpcert.deformations.deformation import Deformation, Geometry, Unit, compose
from warpcert.errors import WarpcertError, look_up
from warpcert.naming import import_object, names_code

__all__ = ["DEFORMATIONS", "Deformation", "define_deformation", "deformation_for"]

_MATRIX = tuple(f"A{row}{column}" for row in "xyz" for column in "xyz")
_SHIFT = ("tx", "ty", "tz")
DEFORMATIONS = {
    deformation.name: deformation
    for deformation in (
        Deformation("rotation-x", geometry.rotation_x, ("angle",), "rad", additive=True),
        Deformation("rotation-y", geometry.rotation_y, ("angle",), "rad", additive=True),
        Deformation("rotation-z", geometry.rotation_z, ("angle",), "rad", additive=True),
        Deformation("rotation-xz", geometry.rotation_xz, ("alpha", "gamma"), "rad"),
        Deformation("rotation-xyz", geometry.rotation_xyz, ("alpha", "beta", "gamma"), "rad"),
        Deformation("translation", geometry.translation, _SHIFT, "length", additive=True),
        Deformation("shearing", geometry.shearing, ("a", "b"), additive=True),
        Deformation("twisting", geometry.twisting, ("gamma",), "rad", additive=True),
        Deformation("tapering", geometry.tapering, ("a", "b")),
        Deformation("affine-nt", geometry.affine_nt, _MATRIX),
        Deformation("affine", geometry.affine, _MATRIX + _SHIFT),
        Deformation("gaussian-noise", geometry.translation, _SHIFT, "length", additive=True, per_point=True),
    )
}
#: What 3DeformRS calls them.
PAPER_NAMES = {
    **{f"rotation-{axes}": f"Rotation{axes.upper()}" for axes in ("x", "y", "z", "xz", "xyz")},
    **{name: name.title().replace("-", "") for name in DEFORMATIONS if not name.startswith("rotation")},
    "affine-nt": "AffineNoTranslation",
}
_ALIASES = {alias.lower(): name for name, alias in PAPER_NAMES.items()}


def deformation_for(name: str | Deformation) -> Deformation:
    """A deformation by name, a composition `a+b`, or the user's own as `package.module:name`."""
    if isinstance(name, Deformation):
        return name
    if "+" in name:
        return compose([deformation_for(part.strip()) for part in name.split("+")])
    if names_code(name):
        if not isinstance(found := import_object(name), Deformation):
            raise WarpcertError(f"{name} is not a deformation; make one with warpcert.define_deformation")
        return found
    key = name.strip().lower().replace("_", "-")
    return look_up("deformation", _ALIASES.get(key, key), DEFORMATIONS)


def define_deformation(name: str, function: Geometry, *, additive: bool = False, unit: Unit = "ratio") -> Deformation:
    """Make a deformation from `function(x, y, z, *parameters) -> (x, y, z)`.

    Only an additive one earns the input guarantee, and that claim is checked numerically.
    """
    if name in DEFORMATIONS or "+" in name:
        raise WarpcertError(f"{name!r} names a built-in deformation or a composition; choose another name")
    parameters = list(inspect.signature(function).parameters.values())[3:]
    if not parameters or any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        raise WarpcertError(f"{name} must take x, y, z and then each of its parameters by name")
    deformation = Deformation(name, function, tuple(parameter.name for parameter in parameters), unit, additive)
    if additive:
        deformation.check_additive()
    return deformation
