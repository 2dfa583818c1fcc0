"""How a report begins: what was proved, the limits of that, and how to repeat it."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from warpcert.deformations import known_deformation
from warpcert.report.attacks import Attacks
from warpcert.report.series import Series
from warpcert.report.sweep import Sweep
from warpcert.report.verification import Verification
from warpcert.report.wording import amount, asked_text, edits_text, guarantee_sentence, radius_unit
from warpcert.runs.commands import command_for
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import grouped
from warpcert.runs.settings import NoiseSettings

#: With more sweeps than this, only the best model of each kind gets a sentence.
_MOST_SENTENCES = 12


class Statement(NamedTuple):
    title: str
    results: list[str]
    meaning: str


class Opening(NamedTuple):
    broken: Sequence[str]
    missing: Sequence[str]
    proved: list[Statement]
    attacked: list[str]
    limits: list[str]
    facts: dict[str, list[str]]
    commands: list[str]

    @classmethod
    def of(
        cls,
        sweeps: Sequence[Sweep],
        verifications: Sequence[Verification],
        attacks: Sequence[Attacks],
        missing: Sequence[str],
        broken: Sequence[str],
    ) -> "Opening":
        every: list[Series[Any]] = [*sweeps, *verifications, *attacks]
        jobs = [job for series in every for job in series.jobs]
        return cls(
            broken=broken,
            missing=missing,
            proved=[*_certified(sweeps), *_verified(verifications)],
            attacked=list(map(_attacked, attacks)),
            limits=list(_limits(sweeps, verifications, attacks)),
            facts=_facts(jobs),
            commands=list(dict.fromkeys(command for job in jobs for command in _commands(job))),
        )


def _title(series: Series[Any]) -> str:
    return f"{series.settings.deformation} on {series.settings.labels.dataset}"


def _share(count: int, series: Series[Any]) -> str:
    total = len(series.objects)
    return f"{count:,} of {total:,} objects ({count / total:.1%})" if total > 1 else f"{count} of 1 object"


def _certified(sweeps: Sequence[Sweep]) -> Iterator[Statement]:
    for own in grouped(sweeps, lambda sweep: (_title(sweep), guarantee_sentence(sweep.settings))):
        ranked = sorted(own, key=lambda sweep: -sweep.acr)
        results = list(map(_certified_sentence, ranked[: 1 if len(sweeps) > _MOST_SENTENCES else None]))
        if len(results) < len(own):
            results[0] += f" It leads {len(own) - 1} more, which are in the tables."
        yield Statement(_title(own[0]), results, guarantee_sentence(own[0].settings))


def _certified_sentence(sweep: Sweep) -> str:
    settings, level = sweep.settings, sweep.best_level
    # Each unlabelled object may take its own best σ, since α was divided among them.
    radii = sweep.radii[:, level] if sweep.labelled else sweep.radii.max(1)
    radii = np.sort(radii[radii > 0])
    sigma = f"σ = {sweep.sigma_names[level]}" if sweep.labelled or len(sweep.sigmas) == 1 else "each object's best σ"
    correctly = "classified correctly and " if sweep.labelled else ""
    sentence = f"{sweep.label}, smoothed at {sigma}, has {_share(len(radii), sweep)} {correctly}certified"
    if sweep.asked:
        return f"{sentence} at {asked_text(settings)}{edits_text(settings)}."
    if not len(radii):
        return f"{sentence}."
    radius = amount(radii[len(radii) // 2], settings.unit, proved=True) + radius_unit(settings)
    return (
        f"{sentence}. At least half of those have a radius of {radius} or more."
        if radii[1:].size
        else f"{sentence}, with a radius of {radius}."
    )


def _verified(verifications: Sequence[Verification]) -> Iterator[Statement]:
    for own in grouped(verifications, lambda series: (_title(series), series.statement())):
        yield Statement(f"{_title(own[0])}, without smoothing", list(map(_verified_sentence, own)), own[0].statement())


def _verified_sentence(series: Verification) -> str:
    correctly = "classified correctly and " if series.labelled else ""
    if series.settings.tolerance:
        radius = amount(float(np.sort(series.radii[:, 0])[len(series.radii) // 2]), series.settings.unit, proved=True)
        return f"{series.label} has at least half of the objects {correctly}proved up to {radius} or more."
    count = int((series.correct & (series.status == "proved")).sum())
    return f"{series.label} has {_share(count, series)} {correctly}proved for {series.range_text}."


def _attacked(series: Attacks) -> str:
    found, tried = int(np.isfinite(series.sizes[series.correct]).sum()), int(series.correct.sum())
    kind = "smoothed" if series.settings.sigmas else "plain"
    sentence = f"{series.title}: {found:,} of {tried:,} attacks on correct answers changed the {kind} class."
    if series.settings.against:
        sentence += f" Finds inside a proved set: {series.inside.sum():,}."
    return sentence


def _limits(
    sweeps: Sequence[Sweep], verifications: Sequence[Verification], attacks: Sequence[Attacks]
) -> Iterator[str]:
    settings = [sweep.settings for sweep in sweeps]
    yield "Each result is about one object and the named deformation, and says nothing of any other."
    if sweeps:
        made = sum(sweep.radii.size for sweep in sweeps)
        wrong = sum(sweep.radii.size * sweep.settings.procedure.alpha for sweep in sweeps)
        yield (
            "A certificate is about the smoothed classifier, which warpcert predict runs, not the network by itself. "
            f"Certificates are statistical: of the {made:,} tried here, at most {wrong:.2g} are expected to be wrong."
        )
        yield "A radius is a lower bound. An object without one is not known to be fragile."
    if verifications or any(not own.whole_scan for own in settings):
        yield (
            "Unless a result is for a whole scan, it is about the points as the model received them. Sampling, "
            "centring or scaling an object anew after it was deformed voids the proof."
        )
    if any(own.guarantee != "input" for own in settings):
        yield "The parameter guarantee is 3DeformRS's. It does not prove that a deformed object keeps its class."
    if any(own.guarantee == "input" and not known_deformation(own.deformation) for own in settings):
        yield "That a user's own deformation is additive was tried on samples, not proved."
    if any(sweep.labelled and sweep.sigmas[1:] for sweep in sweeps):
        yield "The best σ was chosen on these same objects. No single classifier attains an envelope or its ACR."
    if any(sweep.at_ceiling.any() for sweep in sweeps):
        yield "Curves marked ‡ or ▸ end at the ceiling that σ and the number of samples set, not at the model's limit."
    if verifications:
        yield "An exact proof is about the network in exact arithmetic. Rounding at inference is outside it."
    if attacks:
        yield "An attack's size is an upper bound. Finding no attack proves nothing."
    if any(not own.has_evidence for own in settings):
        yield "Results from 3DeformRS's files (§) have no votes, so their radii are shown unchecked."
    if any(own.has_evidence for own in settings):
        yield "Each radius follows from its stored votes. Only a repeat with the model shows that it cast them."


def _facts(jobs: Sequence[StoredJob[Any]]) -> dict[str, list[str]]:
    facts: dict[str, dict[str, None]] = {}
    settings = [job.settings for job in jobs if job.settings.has_evidence]
    for name, value in (
        *((f"Model {own.labels.model}, SHA-256", own.model_hash) for own in settings),
        *(
            (f"Data {own.labels.dataset}, {own.objects:,} at {own.points} points, SHA-256", own.data_hash)
            for own in settings
        ),
        *(("Seed", str(own.procedure.seed)) for own in settings if isinstance(own, NoiseSettings)),
        *(("Versions", origin.versions) for job in jobs for origin in job.origins),
    ):
        facts.setdefault(name, {})[value] = None
    return {name: list(values) for name, values in facts.items()}


def _commands(job: StoredJob[Any]) -> list[str]:
    recorded = [origin.command for origin in job.origins if origin.command]
    return recorded or ([command_for(job.settings)] if job.settings.has_evidence else [])
