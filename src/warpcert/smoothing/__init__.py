"""Which smoothing each deformation gets, and at which σ."""

import math
from collections.abc import Sequence

from warpcert.deformations import DEFORMATIONS, Deformation, deformation_for
from warpcert.errors import WarpcertError, look_up
from warpcert.naming import Numbers, numbers
from warpcert.smoothing.additive import Circular, Gaussian, PointGaussian, Uniform
from warpcert.smoothing.affine import Affine
from warpcert.smoothing.confidence import Bounds
from warpcert.smoothing.profile import Composite, LogProfile
from warpcert.smoothing.quaternion import Quaternion
from warpcert.smoothing.smoothing import Extent, Smoothing

__all__ = ["Bounds", "Extent", "Smoothing", "sigma_for_radius", "sigma_grid", "smoothing_for"]

Choice = tuple[type[Smoothing], Sequence[float]]


def _steps(first: float, last: float, step: float, unit: float = 1.0) -> list[float]:
    return [round(first + count * step, 6) * unit for count in range(round((last - first) / step) + 1)]


_TILTS = _steps(0.01, 0.1, 0.01, math.pi) + _steps(0.15, 0.4, 0.05, math.pi)
_PAPER: dict[str, Choice] = {
    "rotation-x": (Uniform, _TILTS),
    "rotation-y": (Uniform, _TILTS),
    "rotation-z": (Uniform, _steps(0.05, 1, 0.05, math.pi)),
    "rotation-xz": (Uniform, _steps(0.025, 0.5, 0.025, math.pi)),
    "rotation-xyz": (Uniform, sorted(_steps(0.025, 0.3, 0.025, math.pi) + _steps(0.0625, 0.1125, 0.025, math.pi))),
    "translation": (Gaussian, _steps(0.05, 0.8, 0.05)),
    "shearing": (Gaussian, _steps(0.05, 0.5, 0.05)),
    "twisting": (Gaussian, _steps(0.2, 1.3, 0.1)),
    "tapering": (Gaussian, _steps(0.05, 0.7, 0.05)),
    "affine-nt": (Gaussian, _steps(0.01, 0.15, 0.01)),
    "affine": (Gaussian, _steps(0.01, 0.15, 0.01)),
    "gaussian-noise": (PointGaussian, _steps(0.01, 0.13, 0.01)),
}
_ANY_AXIS = (Quaternion, [0.02, 0.04, 0.06, 0.08, 0.1, 0.125, 0.15, 0.2, 0.3, 0.4, 0.6, 1.0])
_AFFINE = (Affine, [*_steps(0.02, 0.16, 0.02), 0.2, 0.25])
_DEFAULT: dict[str, Choice] = {
    **_PAPER,
    **{name: (Circular, _PAPER[name][1]) for name in ("rotation-x", "rotation-y", "rotation-z")},
    "rotation-xz": _ANY_AXIS,
    "rotation-xyz": _ANY_AXIS,
    "tapering": (LogProfile, [*_steps(0.05, 0.4, 0.05), 0.5, 0.6]),
    "affine-nt": _AFFINE,
    "affine": _AFFINE,
}
_PROTOCOLS = {"default": _DEFAULT, "paper": _PAPER}
_MULTIPLES = [0.25, 0.5, 0.75, 1.0, 1.5, 2.0]
_TYPICAL_SIGMA = {"twisting": 0.6, "tapering": 0.2, "rotation-z": 0.6}


def _choice(deformation: Deformation, protocol: str) -> Choice:
    table = look_up("protocol", protocol, _PROTOCOLS)
    if deformation.parts:
        if protocol == "paper":
            raise WarpcertError("the paper's protocol has no compositions; use the default protocol")
        return Composite, _MULTIPLES
    if DEFORMATIONS.get(deformation.name) == deformation:
        return table[deformation.name]
    if deformation.additive:
        deformation.check_additive()
    return PointGaussian if deformation.per_point else Gaussian, [0.4 * multiple for multiple in _MULTIPLES]


def smoothing_for(deformation: str | Deformation, sigma: Numbers, protocol: str = "default") -> Smoothing:
    """The smoothing that certifies `deformation`: with the input guarantee, or the paper's with `protocol="paper"`."""
    deformation = deformation_for(deformation)
    return _choice(deformation, protocol)[0](deformation, numbers(sigma), protocol)


def sigma_grid(deformation: str | Deformation, protocol: str = "default") -> list[tuple[float, ...]]:
    deformation = deformation_for(deformation)
    typical = [_TYPICAL_SIGMA.get(part.name, 1.0) for part in deformation.parts] or [1.0]
    return [tuple(round(step * sigma, 15) for sigma in typical) for step in _choice(deformation, protocol)[1]]


def sigma_for_radius(deformation: str | Deformation, radius: Numbers, protocol: str = "default") -> tuple[float, ...]:
    """The least σ in proportion to `radius` at which 90% of the votes (failing that, 99%) certify it."""
    smoothing = smoothing_for(deformation, sigma_grid(deformation, protocol)[0], protocol)
    sizes = smoothing.per_part("radius", radius)
    for top in (0.9, 0.99):
        for step in range(-32, 64):
            sigma = [float(f"{size * 2 ** (step / 16):.3g}") for size in sizes]
            if isinstance(smoothing, Circular):
                sigma = [min(sigma[0], math.pi)]
            if smoothing.with_sigma(sigma).reaches(sizes, Bounds.from_top(top), Extent(1, 1.0, 1.0)):
                return tuple(sigma)
    raise WarpcertError(f"no σ certifies {smoothing.deformation.name} that far; ask for a smaller radius")
