"""Choosing a smoothing and its σ."""

import inspect
import math

from warpcert import assumptions
from warpcert.deformations import PAPER_NAMES, Deformation, deformation_for
from warpcert.deformations.deformation import Geometry
from warpcert.errors import WarpcertError, look_up
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.noises import Circular
from warpcert.smoothing.regions import Extent
from warpcert.smoothing.smoothing import Smoothing, declared_noise
from warpcert.smoothing.whole_scan import WholeScan
from warpcert.units import Numbers, Unit, pieces

#: A composition's grid, in multiples of its parts' typical σ.
_MULTIPLES = (0.25, 0.5, 0.75, 1.0, 1.5, 2.0)


def define_deformation(name: str, function: Geometry, *, additive: bool = False, unit: Unit = "ratio") -> Deformation:
    """Make a deformation of your own. It is certified with Gaussian noise on its parameters.

    Args:
        name: What results call it.
        function: `(x, y, z, *parameters) -> (x, y, z)` on tensors that broadcast, with points along the last axis.
            What it does to one cloud must not depend on the others in a batch.
        additive: Deforming by δ and then by ε equals deforming by δ + ε. Only that earns the input guarantee. It is
            checked now, and again on each cloud at the σ in use.
        unit: Of the parameters: `rad`, `length` or `ratio`.
    """
    if name in PAPER_NAMES or "+" in name:
        raise WarpcertError(f"{name!r} names a built-in deformation or a composition; choose another name")
    look_up("unit", unit, dict.fromkeys(["rad", "length", "ratio"]))
    parameters = list(inspect.signature(function).parameters.values())[3:]
    if not parameters or any(parameter.kind == parameter.VAR_POSITIONAL for parameter in parameters):
        raise WarpcertError(f"{name} must take x, y, z and then each of its parameters by name")
    deformation = Deformation(name, function, tuple(parameter.name for parameter in parameters), unit, additive)
    assumptions.check_deformation(deformation, [0.01, 0.3])
    return deformation


def smoothing_for(
    deformation: str | Deformation,
    sigma: Numbers,
    protocol: str = "default",
    *,
    whole_scan: bool = False,
    units: str | None = None,
    points: int | None = None,
    normalize: bool = True,
) -> Smoothing:
    """The smoothing that certifies a deformation.

    Args:
        deformation: A name, a composition `a+b`, `package.module:name` or a `Deformation`.
        sigma: The noise level, or one for each part. An angle may be written as `15deg`.
        protocol: `default` for the input guarantee, or `paper` for 3DeformRS's noise and bound.
        whole_scan: Sample and normalise inside each draw, so that the proof is about the raw scan, in any order and
            with points added or deleted. Lengths are then in the scan's units.
        units: For a whole scan, what those are: m, cm, mm, um, km, in or ft. A length may then be written as `2cm`.
        points: For a whole scan, how many a draw takes. Default: the model's, or else 1024.
        normalize: For a whole scan, False keeps each draw's coordinates. Default: as the model's card says.
    """
    if not whole_scan and (units or points or not normalize):
        raise WarpcertError("units, points and normalize describe a whole scan; give whole_scan=True")
    sampler = WholeScan(points, None if normalize else "none", units) if whole_scan else None
    smoothing = Smoothing(deformation_for(deformation), tuple(pieces(sigma)), protocol, sampler)
    assumptions.check_deformation(smoothing.deformation, smoothing.sigmas)
    return smoothing


def sigma_grid(deformation: str | Deformation, protocol: str = "default") -> list[tuple[float, ...]]:
    """The σ that are swept unless others are given, each with one value for each part.

    Args:
        deformation: As for `smoothing_for`.
        protocol: `default`, or `paper` for 3DeformRS's grid.
    """
    deformation = deformation_for(deformation)
    if not deformation.parts:
        return [(round(sigma, 15),) for sigma in declared_noise(deformation, protocol).grid]
    typical = [part.as_part.typical_sigma if part.as_part else 1.0 for part in deformation.parts]
    return [tuple(round(multiple * sigma, 15) for sigma in typical) for multiple in _MULTIPLES]


def sigma_for_radius(smoothing: Smoothing, sizes: tuple[float, ...], points: int = 1) -> tuple[float, ...]:
    """The least σ in proportion to `sizes` at which 90% of the votes (failing that, 99%) certify them."""
    largest = math.pi if isinstance(smoothing.noises[0], Circular) else math.inf
    # Jitter moves every point at once, which is one long move in all their coordinates.
    weights = [
        size * math.sqrt(points) if noise.norm == "each" else size for size, noise in zip(sizes, smoothing.noises)
    ]
    for top in (0.9, 0.99):
        for step in range(-32, 64):
            sigma = tuple(min(float(f"{weight * 2 ** (step / 16):.3g}"), largest) for weight in weights)
            if smoothing.with_sigma(sigma).region.reaches(sizes, Bounds.from_top(top), Extent(points, 1.0, 1.0)):
                return sigma
    raise WarpcertError(f"no σ certifies {smoothing.deformation.name} that far; ask for a smaller radius")
