"""Which results form one curve, and which curves belong in one table."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from warpcert.report.sweep import Sweep
from warpcert.report.tables import Table
from warpcert.report.wording import amount, voting_text
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import grouped
from warpcert.runs.settings import CertifySettings

Job = StoredJob[CertifySettings]


def sweeps_of(jobs: Iterable[Job]) -> list[Sweep]:
    sweeps = [sweep for sweep in map(Sweep, _by_series(jobs)) if sweep.objects]
    _tell_apart(sweeps)
    return sweeps


def _by_series(jobs: Iterable[Job]) -> Iterator[list[Job]]:
    """Jobs that differ only in σ are one sweep, unless they repeat a σ."""
    for group in grouped(jobs, _family):
        sigmas = [sigma for job in group for sigma in job.settings.sigmas]
        if len(set(sigmas)) == len(sigmas):
            yield sorted(group, key=lambda job: job.settings.sigmas)
        else:
            yield from ([job] for job in group)


def _family(job: Job) -> CertifySettings:
    settings = job.settings
    if job.objects[job.rows["object"].iloc[0]].label is None:  # Loose clouds' jobs have each spent their α.
        return settings
    settings = replace(settings, sigmas=(), procedure=replace(settings.procedure, share=True))
    return replace(settings, model_hash="", model_behaviour=()) if settings.weights_per_sigma else settings


def _conditions(sweep: Sweep) -> Hashable:
    settings, procedure = sweep.settings, sweep.settings.procedure
    voting = settings.protocol, procedure.alpha, procedure.samples, procedure.selection_samples, procedure.radius
    return settings.labels.dataset, settings.objects, voting, settings.whole_scan is not None, procedure.edits


def comparable(sweeps: Iterable[Sweep]) -> list[list[Sweep]]:
    """Curves that belong in one table: the same data, protocol, α and sample counts."""
    return grouped((sweep for sweep in sweeps if not sweep.asked), _conditions)


def rivals(sweeps: Iterable[Sweep]) -> list[list[Sweep]]:
    """Of comparable sweeps, those that prove the same kind of thing."""
    return grouped(sweeps, lambda sweep: (sweep.settings.deformation, sweep.settings.guarantee))


def _tell_apart(sweeps: list[Sweep]) -> None:
    for same_name in grouped(sweeps, lambda sweep: sweep.label):
        if len({sweep.settings.points for sweep in same_name}) > 1:
            for sweep in same_name:
                sweep.label += f", {sweep.settings.points} points"
    for same_name in grouped(sweeps, lambda sweep: (sweep.label, _conditions(sweep))):
        for twins in rivals(same_name):
            for number, sweep in enumerate(twins if len(twins) > 1 else [], 1):
                sweep.label += f" (run {number}, weights {sweep.settings.model_hash[:6]})"


def acr_table(sweeps: Sequence[Sweep]) -> Table:
    rows = [_acr_row(sweep, own) for own in rivals(sweeps) for sweep in sorted(own, key=lambda sweep: -sweep.acr)]
    settings = sweeps[0].settings
    return Table(
        f"Average certified radius on {settings.labels.dataset} ({voting_text(settings)})",
        ["deformation", "model", "rank", "ACR", "95% interval", "best σ", "its ACR", "guarantee", "objects"],
        rows,
        "ACR is the area under the envelope, which no single σ attains. Intervals resample the objects.",
    )


def _acr_row(sweep: Sweep, others: Sequence[Sweep]) -> list[str]:
    settings, unit = sweep.settings, sweep.settings.unit
    return [
        settings.deformation,
        sweep.label,
        str(1 + sum(other.acr > sweep.acr for other in others)),
        amount(sweep.acr, unit),
        " – ".join(amount(end, unit) for end in sweep.acr_interval),
        sweep.sigma_names[sweep.best_level],
        amount(float(sweep.radii[:, sweep.best_level].mean()), unit),
        settings.guarantee,
        f"{len(sweep.objects):,}",
    ]
