"""Does each stored result follow from the evidence beside it? Every read of a run asks, and needs no network."""

import json
import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from operator import attrgetter
from typing import Any

import numpy as np

from warpcert.errors import first_line
from warpcert.runs.jobs import StoredJob
from warpcert.runs.records import AttackRecord, CertificateRecord, VerdictRecord
from warpcert.runs.scoring import Scorer
from warpcert.runs.settings import AttackSettings, CertifySettings, Settings, VerifySettings
from warpcert.smoothing.confidence import class_wins, rival_votes

#: Versions of SciPy differ by less than this share.
_ROUNDING = 1e-8
_RECOMPUTED = ("votes", "rival_votes", "samples", "p_lower", "p_rival", "radius")
_UNREADABLE = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
Check = Callable[[Any], Iterator[str]]


def faults(job: StoredJob[Any]) -> Iterator[str]:
    """Each names a result, and what is wrong with it."""
    settings = job.settings
    try:
        check = _CHECKS[type(settings)](job)
    except _UNREADABLE as error:
        yield f"{settings.title}: its settings make no sense ({first_line(error)})"
        return
    for record in job.results():
        try:
            found = list(check(record))
        except _UNREADABLE as error:
            found = [f"it makes no sense ({first_line(error)})"]
        for fault in found:
            yield f"{job.name_of(record)}: {fault}"
    for index, count in job.rows["object"].value_counts().items():
        if count != settings.levels:
            yield f"{settings.title}, object {index}: it has {count} results, not {settings.levels}"


def tally(counts: str) -> dict[int, int]:
    votes = {int(label): count for label, count in json.loads(counts).items()}
    if not all(label >= 0 and type(count) is int and count >= 0 for label, count in votes.items()):
        raise ValueError(f"{counts} are not counts of votes")
    return votes


def _certificates(job: StoredJob[CertifySettings]) -> Check:
    settings, procedure = job.settings, job.settings.procedure
    scorer, recomputed = Scorer(job, procedure.alpha), attrgetter(*_RECOMPUTED)

    @cache
    def counted(counts: str, candidate: int) -> tuple[int, int, int]:
        votes = tally(counts)
        return votes.get(candidate, 0), rival_votes(votes, candidate), sum(votes.values())

    def check(record: CertificateRecord) -> Iterator[str]:
        if not 0 <= record.level < settings.levels:
            yield f"level is {record.level}, and there are {settings.levels} σ"
            return
        votes, rivals, samples = counted(record.counts, record.candidate)
        if samples > procedure.samples or (samples < procedure.samples and not procedure.radius):
            yield f"counts has {samples:,} votes, and the run drew {procedure.samples:,}"
        earned = votes, rivals, samples, *scorer.score(record.object, record.level, votes, rivals, samples)
        if recomputed(record) != earned:
            for name, stored, value in zip(_RECOMPUTED, recomputed(record), earned):
                if not math.isclose(stored, value, rel_tol=_ROUNDING):
                    yield f"{name} is {stored:.10g}, but the stored votes give {value:.10g}"
        if not 0 <= record.evaluations <= samples + procedure.selection_samples:
            yield f"evaluations is {record.evaluations:,}, which is not what its draws can cost"
        yield from _classes(settings, candidate=record.candidate, clean_prediction=record.clean_prediction)

    return check


def _classes(settings: Settings, **labels: int) -> Iterator[str]:
    for name, label in labels.items():
        if not 0 <= label < (len(settings.classes) if settings.classes else math.inf):
            yield f"{name} is {label}, which is no class"


def _verdict(settings: VerifySettings, record: VerdictRecord) -> Iterator[str]:
    """A proof is not stored, so only a repeat can check that. This checks that the verdict is of one piece."""
    found, moves = json.loads(record.counterexample), json.loads(record.counterexample_moves)
    reach = float(np.abs(settings.ranges).max(initial=0))
    yield from _classes(settings, prediction=record.prediction)
    if record.status not in (("proved", "unknown") if found is None else ("refuted", "unknown")):
        yield f"status is {record.status}, with {'no' if found is None else 'a'} counterexample"
    if not 0 <= record.proved_bound <= reach or (record.status == "proved" and record.proved_bound < reach):
        yield f"proved_bound is {record.proved_bound:.10g}, with status {record.status} in a range up to {reach:.10g}"
    if not 0 <= record.boxes <= settings.budget:
        yield f"boxes is {record.boxes:,}, and the budget was {settings.budget:,}"
    if found is None:
        return
    if record.counterexample_class in (None, record.prediction):
        yield "counterexample_class is not another class"
    if not all(low <= value <= high for value, (low, high) in zip(found, settings.ranges, strict=True)):
        yield "counterexample is outside the range"
    elif np.abs(found).max(initial=0) < record.proved_bound:
        yield f"proved_bound is {record.proved_bound:.10g}, and the counterexample is inside it"
    if moves is not None and np.linalg.norm(moves, axis=1).max() > settings.jitter * (1 + _ROUNDING):
        yield "counterexample_moves go farther than the jitter"


def _attack(settings: AttackSettings, record: AttackRecord) -> Iterator[str]:
    if (record.size is None) != (record.attacked_class is None) or (record.inside and record.size is None):
        yield "size, attacked_class and inside disagree on whether anything was found"
    if record.size is None or record.attacked_class is None:
        return
    edit, votes, test = json.loads(record.edit), tally(record.counts), json.loads(record.test)
    size = max(edit["added"], edit["deleted"]) if settings.edit else math.hypot(*json.loads(record.part_sizes))
    if not math.isclose(record.size, size, rel_tol=_ROUNDING):
        yield f"size is {record.size:.10g}, but the stored change has size {size:.10g}"
    if record.prediction in (None, record.attacked_class):
        yield "attacked_class is not another class"
    if record.size < (record.certified_radius or 0) * (1 - _ROUNDING) and not record.inside:
        yield "size is under certified_radius, and inside is not set"
    if settings.sigmas:
        alpha = min(test["alpha"], settings.procedure.alpha)
        if not class_wins(votes.get(record.attacked_class, 0), rival_votes(votes, record.attacked_class), alpha):
            yield f"the stored votes do not confirm attacked_class {record.attacked_class}"


def broken_proofs(job: StoredJob[Any]) -> Iterator[str]:
    """Finds inside a proved set. The parameter guarantee says nothing of a deformed input, so none breaks that."""
    if isinstance(job.settings, AttackSettings) and job.settings.guarantee == "input" and job.rows["inside"].any():
        for record in job.results():
            if record.inside:
                yield (
                    f"{job.name_of(record)}: a change of size {record.size:.4g} inside the certified set gives class "
                    f"{record.attacked_class}, not {record.prediction}"
                )


_CHECKS: dict[type[Settings], Callable[[StoredJob[Any]], Check]] = {
    CertifySettings: _certificates,
    VerifySettings: lambda job: partial(_verdict, job.settings),
    AttackSettings: lambda job: partial(_attack, job.settings),
}
