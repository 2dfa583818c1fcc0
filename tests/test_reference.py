"""Real objects and published weights, against other implementations' results."""

import numpy as np
import pandas as pd
import pytest
import torch

import warpcert as wc
from tests.helpers import MODELNET, SHARED, needs_shared, published, write_h5
from warpcert.deformations import DEFORMATIONS
from warpcert.deformations.registry import PAPER_NAMES
from warpcert.inference import Classifier
from warpcert.verification import Question, Verifier

pytestmark = needs_shared


@pytest.fixture(scope="module")
def model():
    return wc.load_model(published(64), points=64)


@pytest.fixture(scope="module")
def data():
    return wc.load_dataset(MODELNET, points=64, limit=100)


@pytest.mark.parametrize(("points", "correct"), [(16, 1896), (64, 2055), (256, 2096), (1024, 2100)])
def test_clean_accuracy_of_the_published_weights(points, correct):
    everything = wc.load_dataset(MODELNET, points=points)
    assert (Classifier(wc.load_model(published(points)))(everything.points) == everything.labels).sum() == correct


@pytest.mark.parametrize("name", PAPER_NAMES)
def test_the_papers_protocol_agrees_with_the_authors_code(name, model, data):
    theirs = pd.read_csv(SHARED / "reference" / "3deformrs-pointnet64.csv").query("deformation == @name").head(50)
    ours = wc.sweep(model, data.subset(range(50)), name, [theirs.sigma.iloc[0]], protocol="paper").to_dataframe()
    theirs = theirs.reset_index()
    clear = theirs.p_lower > 0.6
    assert (ours.prediction == theirs.prediction)[clear].all() and clear.sum() >= 10
    # Both bounds have a binomial error, which the arcsine makes the same at every probability.
    errors = (np.arcsin(np.sqrt(ours.p_lower)) - np.arcsin(np.sqrt(theirs.p_lower)))[clear] * np.sqrt(2000)
    assert errors.abs().max() < 4.5 and abs(errors.mean()) < 4 / np.sqrt(clear.sum())
    assert ours.radius.mean() == pytest.approx(theirs.radius.mean(), rel=0.04)


@pytest.mark.parametrize(
    ("axis", "degrees", "proved"),
    [
        ("x", 1, 83),
        ("x", 5, 77),
        ("x", 10, 67),
        ("x", 15, 49),
        ("y", 1, 86),
        ("y", 5, 80),
        ("y", 10, 75),
        ("y", 15, 56),
        ("z", 3, 85),
        ("z", 20, 81),
        ("z", 60, 80),
    ],
)
def test_exact_verification_has_the_known_counts(axis, degrees, proved, model, data):
    verdicts = list(Verifier(model, Question.of(f"rotation-{axis}", f"{degrees}deg")).run(data.points))
    statuses = [verdict.status for verdict, label in zip(verdicts, data.labels) if verdict.prediction == label]
    assert (statuses.count("proved"), statuses.count("refuted")) == (proved, 86 - proved)
    assert "unknown" not in [verdict.status for verdict in verdicts]


def test_a_y_up_copy_gives_the_same_accuracy_and_certificates(model):
    whole = wc.load_dataset(MODELNET, limit=300)
    x, y, z = whole.points.unbind(-1)
    for path in ("shards/ply_data_test0.h5", "plain.h5"):
        write_h5(path, data=torch.stack([x, z, -y], -1), label=whole.labels)
    versions = [
        wc.load_dataset(source, points=64, limit=300, up=up)
        for source, up in ((MODELNET, None), ("shards", None), ("plain.h5", "y"))
    ]
    radii = [wc.sweep(model, version.subset(range(8)), "twisting", [0.8]).radii for version in versions]
    assert all(torch.equal(version.points, versions[0].points) for version in versions) and all(
        (own == radii[0]).all() for own in radii
    )
    with pytest.raises(wc.WarpcertError, match="near chance"):
        wc.sweep(model, "plain.h5", "twisting", [0.8])


@pytest.mark.parametrize(("name", "sigma"), [("rotation-xyz", 1.0), ("translation", 0.8)])
def test_at_most_one_vote_in_ten_thousand_differs_from_plain_float32(name, sigma, model, data):
    smoothing, classifier = wc.smoothing_for(name, sigma), Classifier(model)
    clouds = smoothing.apply(data.points.repeat(100, 1, 1), smoothing.draw(np.random.default_rng(0), 10_000))
    assert (classifier(clouds) != classifier.plain_logits(clouds).argmax(1)).sum() <= 1


def attacks_inside(certificate, generator, count):
    """Parameters at the edge of the certified set, in random directions."""
    for direction in generator.normal(size=(count, certificate.smoothing.deformation.size(64))):
        low, high = (
            0.0,
            3.1 / np.abs(direction).sum() if certificate.smoothing.norm == "angle" else 4 / np.abs(direction).max(),
        )
        for _ in range(12):
            middle = (low + high) / 2
            low, high = (middle, high) if certificate.covers(middle * direction) else (low, middle)
        yield low * direction


@pytest.mark.parametrize("name", [*DEFORMATIONS, "twisting+tapering+rotation-z"])
def test_a_search_inside_each_radius_changes_no_smoothed_prediction(name, model, data):
    """For each of 30 objects, the candidate that loses most votes in a short trial gets a full prediction."""
    smoothing, generator = (
        wc.smoothing_for(name, wc.sigma_grid(name)[0 if name == "translation" else 3]),
        np.random.default_rng(0),
    )
    smoothed, attacked, expected = wc.SmoothedClassifier(model, smoothing), [], []
    for cloud in data.points[:30]:
        if (certificate := smoothed.certify(cloud, samples=300, selection_samples=30)).certified:
            candidates = smoothing.deformation(cloud, np.array(list(attacks_inside(certificate, generator, 12))))
            votes = smoothed.classifier(smoothing.apply(candidates.repeat(25, 1, 1), smoothing.draw(generator, 300)))
            attacked.append(candidates[int((votes.reshape(25, 12) == certificate.prediction).sum(0).argmin())])
            expected.append(certificate.prediction)
    answers = list(smoothed.predict_all(attacked, samples=400, alpha=1e-6))
    assert (
        all(answer in (None, wanted) for answer, wanted in zip(answers, expected))
        and len(answers) - answers.count(None) >= 10
    )
