"""Check a stored run: its arithmetic, its objects and its settings, and with the model, a sample of the work itself."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from warpcert.attacks.targets import Test
from warpcert.data.dataset import Dataset
from warpcert.deformations import Deformation
from warpcert.errors import WarpcertError, whole_number
from warpcert.inference import Classifier
from warpcert.progress import Progress
from warpcert.runs.checks import broken_proofs, tally
from warpcert.runs.jobs import StoredJob
from warpcert.runs.migrations import FIRST_VERSIONS
from warpcert.runs.reading import read_runs, stored_faults
from warpcert.runs.records import VerdictRecord
from warpcert.runs.settings import AttackSettings, CertifySettings, Settings, VerifySettings
from warpcert.tasks.attack import change_of
from warpcert.tasks.restoring import Given, attacker_of, certify_task, jobs_about, settings_of, stored_data, verify_task
from warpcert.tasks.verify import Verify

DEFAULT_SAMPLE = 8
#: On another machine, rounding may change one vote in this many.
_VOTES_A_FLIP = 500
#: Each yields a stored record and what is wrong with it.
Repeat = Callable[[StoredJob[Any], Deformation, Classifier, Dataset], Iterator[tuple[Any, str]]]


@dataclass
class Findings:
    mismatches: list[str] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)
    unchecked: list[str] = field(default_factory=list)


def audit_run(run: Path, classifier: Classifier | None, given: Given, sample: int, seed: int) -> Findings:
    sample, seed = whole_number("sample", sample, 1, 10**9), whole_number("seed", seed, 0, 2**63)
    try:
        read, findings = read_runs([run]), Findings()
    except WarpcertError:  # Reading stops at the first fault.
        if mismatches := list(stored_faults([run])):
            return Findings(mismatches)
        raise
    jobs = [job for job in read.jobs if job.settings.has_evidence and len(job.rows)]
    if not jobs:
        raise WarpcertError(
            f"{run} has nothing to audit: no finished objects, or only 3DeformRS's, which keep no votes"
        )
    findings.unchecked += [*read.missing, *(job.shortfall for job in read.jobs if job.shortfall)]
    findings.unchecked += [
        f"{job.settings.title}: it has no votes" for job in read.jobs if not job.settings.has_evidence
    ]
    _say_what_was_read(jobs, findings)
    for job in {job.settings.data_hash: job for job in jobs}.values():
        _check_objects(job, findings)
    for job in jobs:
        _check_settings(job, given, findings)
    if classifier is None:
        findings.unchecked.append("that the network cast these votes, or has these verdicts: give --model")
    elif not findings.mismatches:
        _repeat(jobs, classifier, given, sample, seed, findings)
    findings.mismatches += [line for job in jobs for line in broken_proofs(job)]
    return findings


def _say_what_was_read(jobs: list[StoredJob[Any]], findings: Findings) -> None:
    for kind, what in _READ.items():
        if count := sum(len(job.rows) for job in jobs if isinstance(job.settings, kind)):
            findings.checked.append(f"{count:,} {kind.table if count > 1 else kind.table.removesuffix('s')}: {what}")
    if any(origin.versions == FIRST_VERSIONS for job in jobs for origin in job.origins):
        findings.unchecked.append("edits that change no bound, in rows of format 1, which kept no digests")
    else:
        findings.checked.append("every row against its digest")


def _check_objects(job: StoredJob[Any], findings: Findings) -> None:
    settings, data = job.settings, stored_data(job)
    what = f"the objects of {settings.labels.dataset} against their hash, {settings.data_hash[:16]}"
    if data is None or len(data) != settings.objects:
        findings.unchecked.append(f"{what}: the run does not hold them all")
    elif settings.data_hash in (data.fingerprint, data.subset(np.argsort(data.indices).tolist()).fingerprint):
        findings.checked.append(what)
    elif any("?" in cloud.name for cloud in data.clouds):
        findings.unchecked.append(f"{what}: a name that was not Unicode is stored with a ? in it")
    else:
        findings.mismatches.append(
            f"the points, labels, names or frames of {settings.labels.dataset} are not those of its hash"
        )


def _check_settings(job: StoredJob[Any], given: Given, findings: Findings) -> None:
    """The radius formula and the guarantee must be those that this deformation's noise has."""
    settings = job.settings
    if not isinstance(settings, CertifySettings):
        return
    deformation = given.deformation_of(settings)
    if deformation is None:
        findings.unchecked.append(f"the guarantee of {settings.title}: give --deformation package.module:name")
    elif differences := settings.differences(settings_of(certify_task(settings, deformation, ()), settings)):
        findings.mismatches.append(f"{settings.title}: its noise does not have the stored {', '.join(differences)}")


def _repeat(
    jobs: list[StoredJob[Any]], classifier: Classifier, given: Given, sample: int, seed: int, findings: Findings
) -> None:
    own, generator = jobs_about(classifier, jobs), np.random.default_rng(seed)
    findings.unchecked += [
        f"a repeat of {job.settings.title}: it is for another model" for job in jobs if job not in own
    ]
    sources: dict[str | None, Settings] = {job.settings.digest: job.settings for job in jobs}
    with Progress("Repeating", len(own)) as progress:
        for job in own:
            source = sources.get(job.settings.against) if isinstance(job.settings, AttackSettings) else None
            deformation, data = given.required_deformation(job.settings), given.objects_of(job, classifier.card, source)
            some = data.subset(np.sort(generator.permutation(len(data))[:sample]).tolist())
            part = replace(job, rows=job.rows[job.rows["object"].isin(some.indices)])
            for record, fault in _REPEATS[type(job.settings)](part, deformation, classifier, some):
                findings.mismatches.append(f"{job.name_of(record)}: {fault}")
            findings.checked.append(f"{job.settings.title}: {len(some):,} of {len(data):,} objects repeated")
            progress.advance()


def _certificates(
    job: StoredJob[CertifySettings], deformation: Deformation, classifier: Classifier, data: Dataset
) -> Iterator[tuple[Any, str]]:
    repeated = {
        record[:2]: record for record in certify_task(job.settings, deformation, data.features).run(classifier, data)
    }
    for record in job.results():
        again: Any = repeated[record[:2]]
        for name in ("candidate", "clean_prediction"):
            if getattr(record, name) != getattr(again, name):
                yield record, f"{name} is {getattr(record, name)}, but the model gives {getattr(again, name)}"
        if _votes_differ(tally(record.counts), tally(again.counts)):
            yield record, f"counts is {record.counts}, but the model votes {again.counts}"


def _votes_differ(stored: dict[int, int], cast: dict[int, int]) -> bool:
    moved = sum(abs(stored.get(label, 0) - cast.get(label, 0)) for label in stored | cast) / 2
    return moved > sum(stored.values()) // _VOTES_A_FLIP


def _verdicts(
    job: StoredJob[VerifySettings], deformation: Deformation, classifier: Classifier, data: Dataset
) -> Iterator[tuple[Any, str]]:
    """Another version may cut other boxes, so it is the claims that are repeated, not the search."""
    task, stored = verify_task(job.settings, deformation), {record.object: record for record in job.results()}
    for position, again in enumerate(task.run(classifier, data)):
        assert isinstance(again, VerdictRecord)
        record, one = stored[again.object], data.subset([position])
        if record.prediction != again.prediction:
            yield record, f"prediction is {record.prediction}, but the model gives {again.prediction}"
        elif record.status == "proved" != again.status:
            yield record, f"status is proved, but a repeat ends as {again.status}"
        elif record.proved_bound > again.proved_bound and not _holds(task, classifier, one, record, again):
            yield record, f"proved_bound is {record.proved_bound:.10g}, but a repeat proves {again.proved_bound:.10g}"
        if (parameters := json.loads(record.counterexample)) is not None:
            cloud = deformation(one.points.double(), parameters or [0.0])
            cloud[..., :3] += torch.tensor(json.loads(record.counterexample_moves) or 0.0, dtype=cloud.dtype)
            if (answer := int(classifier.plain_logits(cloud.float()).argmax())) != record.counterexample_class:
                yield record, f"counterexample_class is {record.counterexample_class}, but the model gives {answer}"


def _holds(task: Verify, classifier: Classifier, one: Dataset, record: VerdictRecord, again: VerdictRecord) -> bool:
    """Prove the stored bound directly. So close to the edge that may stay open, and then it must be in tolerance."""
    bound, question = record.proved_bound, task.question
    ranges = tuple((max(low, -bound), min(high, bound)) for low, high in question.ranges)
    direct: Any = Verify(replace(question, ranges=ranges, tolerance=None), task.precision).run(classifier, one)[0]
    is_close = bound <= again.proved_bound + (question.tolerance or 0)
    return direct.status == "proved" or (direct.status == "unknown" and is_close)


def _attacks(
    job: StoredJob[AttackSettings], deformation: Deformation, classifier: Classifier, data: Dataset
) -> Iterator[tuple[Any, str]]:
    """A find stands by itself, so it is tried again, and the search is not."""
    attacker, clouds = attacker_of(job.settings, deformation, data.features), dict(zip(data.indices, data.clouds))
    for record in (record for record in job.results() if record.size is not None):
        subject, (edit, parameters) = attacker.subject(clouds[record.object]), change_of(record)
        size = attacker.described(subject, record.prediction, edit, parameters).size
        if not math.isclose(size, record.size, rel_tol=1e-6, abs_tol=1e-12):
            yield record, f"size is {record.size:.10g}, but its parameters have size {size:.10g}"
        test = Test(**json.loads(record.test) or {})
        again = attacker.target(classifier, record.object).decide(subject.changed(edit, deformation, parameters), test)
        if again.prediction != record.attacked_class:
            yield record, f"attacked_class is {record.attacked_class}, but the model gives {again.prediction}"


_READ: dict[type[Settings], str] = {
    CertifySettings: "each bound and radius recomputed from its votes",
    VerifySettings: "each status against its bound, range and counterexample",
    AttackSettings: "each find against its size and its confirming votes",
}
_REPEATS: dict[type[Settings], Repeat] = {
    CertifySettings: _certificates,
    VerifySettings: _verdicts,
    AttackSettings: _attacks,
}
