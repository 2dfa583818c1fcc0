"""Which results form one curve, and which curves belong in one table."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace

from warpcert.report.sweep import Sweep
from warpcert.report.tables import Table
from warpcert.report.wording import CEILING, amount, interval_text, voting_text
from warpcert.runs.jobs import StoredJob
from warpcert.runs.reading import grouped
from warpcert.runs.settings import CertifySettings

Job = StoredJob[CertifySettings]
_MARKS = {
    "≈": "Not told apart from the best by a paired 95% interval.",
    "‡": CEILING,
    "†": "Parameter guarantee only.",
    "§": "From a file without votes, which cannot be audited.",
}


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
    """Models by deformations."""
    settings, columns = sweeps[0].settings, rivals(sweeps)
    models = grouped(sweeps, lambda sweep: (sweep.label, sweep.settings.points))
    facts = {"model": [own[0].label for own in models]}
    if len({sweep.settings.points for sweep in sweeps}) > 1:
        facts["points"] = [str(own[0].settings.points) for own in models]
    keys = len(facts)
    if len({len(sweep.objects) for sweep in sweeps}) > 1:
        facts["objects"] = [_span([len(sweep.objects) for sweep in own], "{:,}") for own in models]
    accuracies = [[sweep.clean_correct.mean() for sweep in own if sweep.clean_correct is not None] for own in models]
    if any(accuracies):
        facts["clean accuracy"] = [_span(own, "{:.1%}") for own in accuracies]
    rows, bold = [[*cells, *[""] * len(columns)] for cells in zip(*facts.values())], []
    for column, own in enumerate(columns, len(facts)):
        best = _best(own)
        for sweep in own:
            row = next(row for row, model in enumerate(models) if sweep in model)
            rows[row][column] = amount(sweep.acr, sweep.settings.unit) + _marks(sweep, best)
            if sweep.acr == best.acr and own[1:]:
                bold.append((row, column))
    header = [*facts, *(own[0].settings.deformation + "†" * (own[0].settings.guarantee != "input") for own in columns)]
    title = f"Average certified radius on {settings.labels.dataset} ({voting_text(settings)})"
    return Table(
        title,
        header,
        rows,
        _acr_note(sweeps, [*header[len(facts) :], *(cell for row in rows for cell in row[keys:])]),
        bold,
        keys,
    )


def _span(values: Sequence[float], form: str) -> str:
    """A model may have other weights for each deformation."""
    return "–".join(dict.fromkeys(form.format(end(values)) for end in (min, max))) if values else ""


def _best(sweeps: Sequence[Sweep]) -> Sweep:
    return max(sweeps, key=lambda sweep: sweep.acr)


def _marks(sweep: Sweep, best: Sweep) -> str:
    difference = sweep.acr_minus(best) if sweep.acr < best.acr else None
    is_close = difference is not None and difference.high >= 0
    marks = {"≈": is_close, "‡": sweep.envelope_at_ceiling, "§": not sweep.settings.has_evidence}
    return "".join(mark for mark, applies in marks.items() if applies)


def _acr_note(sweeps: Sequence[Sweep], cells: Sequence[str]) -> str:
    counts, points = {len(sweep.objects) for sweep in sweeps}, {sweep.settings.points for sweep in sweeps}
    sentences = ["ACR is the area under the envelope over σ, which no single σ attains."]
    if len(counts) == 1:
        sentences.append(f"Objects: {counts.pop():,}.")
    sentences.append(f"Points: {points.pop()}." if len(points) == 1 else "The models take different numbers of points.")
    if lengths := dict.fromkeys(sweep.settings.length_unit for sweep in sweeps if sweep.settings.unit == "length"):
        sentences.append(f"Lengths are in {' or '.join(lengths)}.")
    sentences.append("Input guarantee, unless marked." if "†" in "".join(cells) else "Input guarantee.")
    return " ".join([*sentences, *(f"{mark} {meaning}" for mark, meaning in _MARKS.items() if mark in "".join(cells))])


def paired_table(sweeps: Sequence[Sweep]) -> Table:
    rows = [
        _paired_row(sweep, _best(own)) for own in rivals(sweeps) for sweep in sorted(own, key=lambda sweep: -sweep.acr)
    ]
    settings = sweeps[0].settings
    return Table.of(
        f"Intervals on {settings.labels.dataset} ({voting_text(settings)})",
        rows,
        "95% intervals, by resampling the objects. A model is compared with the best on the objects that both have, "
        "resampled together. Each interval stands alone, with no allowance for the number of comparisons.",
    )


def _paired_row(sweep: Sweep, best: Sweep) -> dict[str, str]:
    settings, unit = sweep.settings, sweep.settings.unit
    row = {
        "deformation": settings.deformation,
        "model": sweep.label,
        "points": str(settings.points),
        "ACR": amount(sweep.acr, unit),
        "interval": interval_text(*sweep.acr_interval, unit),
        "best σ": sweep.sigma_names[sweep.best_level],
        "its ACR": amount(float(sweep.radii[:, sweep.best_level].mean()), unit),
    }
    if sweep is not best and (difference := sweep.acr_minus(best)):
        row["minus the best"] = amount(difference.value, unit)
        row["paired interval"] = interval_text(difference.low, difference.high, unit)
        row["objects in both"] = f"{difference.objects:,}"
    return row
