"""Radii and guarantees in words."""

import math
import re
from collections.abc import Sequence

from warpcert.features import COLOURS, INTENSITY, NORMALS
from warpcert.runs.settings import AttackSettings, CertifySettings, NoiseSettings, Part, Settings
from warpcert.smoothing.regions import Cap, Free
from warpcert.units import Unit

_NORMS = {
    "abs": "",
    "l1": " (ℓ1 norm)",
    "l2": " (ℓ2 norm)",
    "angle": " (about any axis)",
    "each": " (for each point)",
}
CEILING = "The curve ends at the ceiling that σ and the number of samples set, not at the model's limit."


def scale_of(unit: Unit) -> float:
    """Angles are shown in degrees."""
    return 180 / math.pi if unit == "rad" else 1.0


def amount(value: float, unit: Unit, proved: bool = False) -> str:
    """Three digits, with a degree sign for angles. What is `proved` is rounded down, never up."""
    shown = value * scale_of(unit)
    if proved and shown > 0:
        step = 10.0 ** (math.floor(math.log10(shown)) - 2)
        shown = math.floor(shown / step + 1e-9) * step
    return f"{float(f'{shown:.3g}'):g}{'°' if unit == 'rad' else ''}"


def interval_text(low: float, high: float, unit: Unit) -> str:
    return f"{amount(low, unit)} to {amount(high, unit)}"


def sigma_text(sigma: Sequence[float], settings: NoiseSettings) -> str:
    """The numbers are those that `--sigma` takes, so an angle's stays in radians."""
    regions = [noise.region for noise in settings.noises] or [""] * len(sigma)
    units = {"rad": " rad", "length": f" {settings.length_unit}", "ratio": ""}
    return " + ".join(
        f"{value:.3g}{' (quaternion)' if region == Cap.name else units[part.unit]}"
        for value, part, region in zip(sigma, settings.parts, regions)
    )


def unit_text(part: Part, settings: Settings) -> str:
    """What follows an amount of this part, with a space before it."""
    words = [settings.length_unit if part.unit == "length" else "", part.measure]
    return "".join(f" {word}" for word in words if word)


def radius_unit(settings: Settings) -> str:
    """The same for a radius. One over several parts has no unit of its own."""
    return "" if settings.parts[1:] else unit_text(settings.parts[0], settings)


def axis_label(settings: NoiseSettings) -> str:
    unit = (" degrees" if settings.unit == "rad" else "") + radius_unit(settings)
    return f"{settings.deformation} radius{',' if unit else ''}{unit}{_NORMS[settings.norm]}"


def _measured(settings: NoiseSettings) -> str:
    unit = radius_unit(settings)
    return f"{' in' if unit and settings.unit == 'length' else ''}{unit}{_NORMS[settings.norm]}"


def edits_text(settings: NoiseSettings) -> str:
    edits = settings.procedure.edits
    return f" with {edits.added:,} added and {edits.deleted:,} deleted" if any(edits) else ""


def voting_text(settings: CertifySettings, alpha: str | None = None) -> str:
    procedure = settings.procedure
    samples = f"{procedure.selection_samples:,} + {procedure.samples:,}"
    if procedure.radius:
        samples = f"up to {procedure.samples:,}"
    paper = "paper's protocol, " if settings.protocol == "paper" else ""
    whole = f"whole scans{edits_text(settings)}, " if settings.whole_scan else ""
    return f"{whole}{paper}{alpha or f'α = {procedure.alpha:.3g}'}, {samples} samples"


def conditions(settings: CertifySettings, alpha: str | None = None) -> str:
    """What every figure and table carries."""
    return f"{settings.guarantee} guarantee, {voting_text(settings, alpha)}"


def asked_text(settings: CertifySettings) -> str:
    """The radius that was asked for, in few words."""
    asked = zip(settings.parts, settings.procedure.radius or ())
    return " + ".join(amount(size, part.unit, proved=True) + unit_text(part, settings) for part, size in asked)


def _covered(settings: CertifySettings) -> str:
    parts, asked = settings.parts, settings.procedure.radius
    if not asked:
        has_lengths = parts[1:] and any(part.unit == "length" for part in parts)
        lengths = f", with angles in radians and lengths in {settings.length_unit}" if has_lengths else ""
        return f"{settings.deformation} within its radius{_measured(settings)}{lengths}"
    ranges = [
        f"{part.name} of up to {amount(size, part.unit, proved=True)}{unit_text(part, settings)}{_NORMS[noise.norm]}"
        for part, noise, size in zip(parts, settings.noises, asked)
    ]
    return ranges[0] if len(ranges) == 1 else f"{_listed(ranges)} at once"


def _listed(items: Sequence[str]) -> str:
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def _whole_scan_sentences(settings: CertifySettings, risk: str) -> str:
    assert settings.whole_scan
    changes, edits = ["put its rows in any order"], settings.procedure.edits
    costly = [part for part, noise in zip(settings.parts, settings.noises) if noise.region != Free.name]
    excluded = []
    if settings.framed or settings.whole_scan.normalization == "none":
        centre = "its certified frame's centre" if settings.framed else "the origin"
        excluded.append(f"any other translation or scaling (deformations act about {centre})")
    elif any(part.unit == "length" for part in costly):
        changes.append("move it anywhere")
        excluded.append("scaling")
    else:
        changes += ["move it anywhere", "scale it by any factor"]
    if edits.added:
        changes.append(f"add up to {edits.added:,} points anywhere")
    if edits.deleted:
        changes.append(f"delete up to {edits.deleted:,}")
    if costly:
        changes.append(f"deform it by any {_covered(settings)}")
    return (
        f"Input guarantee, for the whole scan: {_listed(changes)}, all together, and the smoothed classifier gives "
        f"the same class; {risk}. Not covered: {', and '.join([*excluded, 'another scan of the same object'])}."
    )


def _features_sentence(settings: CertifySettings) -> str:
    """What the proof takes to happen to the other columns."""
    clauses = []
    if COLOURS in settings.features:
        clauses.append("colours stay with their point")
    if INTENSITY in settings.features:
        clauses.append("intensity stays with its point")
    if NORMALS in settings.features:
        clauses.append("normals turn with the surface")
        if per_point := [part.name for part in settings.parts if part.per_point]:
            clauses[-1] += f" but are left as they are by {per_point[0]}, so normals estimated afresh are not covered"
    return f" {_listed(clauses).capitalize()}." if clauses else ""


def guarantee_sentence(settings: CertifySettings) -> str:
    return _guarantee(settings) + _features_sentence(settings)


def _guarantee(settings: CertifySettings) -> str:
    risk = f"each certificate is wrong with probability at most {settings.procedure.alpha:.3g}"
    if settings.whole_scan:
        return _whole_scan_sentences(settings, risk)
    if settings.guarantee == "input":
        return (
            f"Input guarantee: deform a certified object by any {_covered(settings)} "
            f"and the smoothed classifier gives the same class; {risk}."
        )
    return (
        f"Parameter guarantee: the class holds when the noise's own parameters are shifted by any {_covered(settings)}"
        f", which does not prove that it holds for a deformed input; {risk}."
    )


def attack_conditions(settings: AttackSettings) -> str:
    if not settings.sigmas:
        return f"the plain network{edits_text(settings)}"
    whole = "whole scans, " if settings.whole_scan else ""
    confirmed = f"finds confirmed at α = {settings.procedure.alpha:.3g}"
    return f"{whole}{settings.guarantee} guarantee{edits_text(settings)}, {confirmed}"


def attack_sentence(settings: AttackSettings) -> str:
    if settings.edit:
        size = f"the number of points {settings.edit}"
    else:
        size = f"that of the {settings.deformation}{_measured(settings)}{edits_text(settings)}"
    proof = "The network itself gives the other class at each find."
    if settings.sigmas:
        proof = f"Fresh votes confirmed each find; it is wrong with probability at most {settings.procedure.alpha:.3g}."
    return f"A size is {size}. {proof} A smaller change may exist, and finding none proves nothing."


def file_name(text: str, taken: set[str]) -> str:
    """Safe on any file system, and not yet in `taken`."""
    name = stem = re.sub(r"[^a-z0-9+.]+", "-", text.lower()).strip("-.")[:120] or "result"
    number = 1
    while name in taken:
        number += 1
        name = f"{stem}-{number}"
    taken.add(name)
    return name
