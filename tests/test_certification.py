import copy
import math

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import warpcert as wc
from tests.helpers import Rule
from warpcert.certification.groups import certify_clouds
from warpcert.certification.procedure import Procedure
from warpcert.data.cloud import as_cloud
from warpcert.deformations import DEFORMATIONS
from warpcert.deformations.registry import PAPER_NAMES
from warpcert.inference import Classifier

CLOUD = torch.eye(4, 3)
SHIFT = wc.smoothing_for("translation", 1.0)


def wall(distance):
    """Class 0 until the cloud has moved this far along x, which is therefore the true radius at every σ."""
    return Rule(lambda clouds: clouds[:, 3, 0] > distance)


def many(model, smoothings, procedure, count):
    return list(certify_clouds(Classifier(model), smoothings, procedure, [as_cloud(CLOUD)] * count, range(count)))


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_wrong_certificates_occur_at_most_at_rate_alpha_at_each_shared_sigma(protocol):
    levels = [wc.smoothing_for("translation", sigma, protocol) for sigma in (0.5, 0.7, 1.0)]
    radii = np.array([[c.radius for c in own] for own in many(wall(0.6), levels, Procedure(200, 20, alpha=0.1), 1500)])
    assert (((radii > 0.6).mean(0) > 0.03) & ((radii > 0.6).mean(0) <= 0.1)).all()
    # The votes behind the last σ are binomial, though most were cast at an earlier one.
    votes = [own[-1].votes[0] for own in many(wall(0.6), levels, Procedure(200, 20), 1000)]
    top = stats.norm.cdf(0.6)
    assert np.mean(votes) == pytest.approx(200 * top, abs=0.7) and np.var(votes) == pytest.approx(
        200 * top * (1 - top), rel=0.15
    )


def test_the_sequential_test_errs_at_most_at_rate_alpha_at_the_threshold():
    answers = [own.certified for [own] in many(wall(1.0), [SHIFT], Procedure(400, alpha=0.1, radius=(1.0,)), 1500)]
    assert 0 < np.mean(answers) <= 0.1


def test_clear_questions_stop_early():
    yes, no = (wc.SmoothedClassifier(wall(distance), SHIFT).certify(CLOUD, radius=1.2) for distance in (5.0, 0.3))
    assert yes.certified and yes.covers([1.2, 0, 0]) and not yes.covers([1.21, 0, 0]) and yes.evaluations < 130
    assert (no.certified, no.prediction, no.radius, no.covers([0, 0, 0])) == (
        False,
        None,
        0,
        False,
    ) and no.evaluations < 130


@pytest.mark.parametrize("name", [*DEFORMATIONS, "twisting+tapering"])
def test_a_seed_gives_the_same_draws_at_any_batch_size_and_none_is_noise_free(name):
    def draws(batch_size, **options):
        smoothed = wc.SmoothedClassifier(Rule(lambda clouds: clouds[:, 0, 0] > 0), smoothing, batch_size=batch_size)
        seen, logits = set(), smoothed.classifier.reference.logits
        smoothed.classifier.classes(4)
        smoothed.classifier.reference.logits = lambda clouds, keys: (
            seen.update(cloud.numpy().tobytes() for cloud in clouds) or logits(clouds, keys)
        )
        smoothed.certify(CLOUD + 0.1, samples=1100, selection_samples=20, **options)
        return seen

    smoothing = wc.smoothing_for(name, wc.sigma_grid(name)[3])
    first = draws(7)
    assert first == draws(512) and len(first) >= 1119 and (CLOUD + 0.1).numpy().tobytes() not in first
    assert len(first & draws(512, seed=1)) <= 1 and len(first & draws(512, index=1)) <= 1


def test_a_sweep_without_sharing_equals_single_certificates_and_sharing_saves_evaluations(pointnet, objects):
    apart = wc.sweep(pointnet, objects, "twisting", [0.6, 0.8], samples=200, share=False)
    alone = wc.SmoothedClassifier(pointnet, wc.smoothing_for("twisting", 0.8)).certify(
        objects.clouds[2], samples=200, index=2
    )
    record = apart.to_dataframe().query("index == 2 and sigma == 0.8").iloc[0]
    assert (record.radius, record.p_lower, record.prediction) == (alone.radius, alone.p_lower, alone.prediction)
    assert wc.sweep(pointnet, objects, "twisting", [0.6, 0.8], samples=200).evaluations < 0.6 * apart.evaluations


def test_the_papers_ten_grids_take_a_third_of_the_evaluations():
    cost = full = 0
    for name in PAPER_NAMES.keys() - {"rotation-x", "rotation-y"}:
        levels = [wc.smoothing_for(name, sigma, "paper") for sigma in wc.sigma_grid(name, "paper")]
        [certificates] = many(wall(1), levels, Procedure(), 1)
        cost, full = cost + sum(certificate.evaluations for certificate in certificates), full + 1100 * len(levels)
    assert full == 1100 * 150 and full / cost > 2.8


def test_batches_are_filled_across_objects_and_do_not_grow_with_the_samples():
    sizes = []
    model = Rule(lambda clouds: sizes.append(len(clouds)) or clouds[:, 0, 0] > 9)
    many(model, [SHIFT], Procedure(20, 5), 30)
    assert max(sizes) > 100
    classifier = Classifier(model)
    classifier.on_votes = sizes.append
    list(certify_clouds(classifier, [SHIFT], Procedure(50_000), [as_cloud(CLOUD)], [0]))
    assert max(sizes) == 1024


def test_predict_abstains_on_a_tie_and_draws_fresh_noise():
    assert wc.SmoothedClassifier(wall(-1.0), SHIFT).predict(CLOUD) == 1
    tied = wc.SmoothedClassifier(wall(0.0), SHIFT)
    answers = list(tied.poll_all([CLOUD] * 2, 20_000, 1e-9)) + list(tied.poll_all([CLOUD] * 2, 20_000, 1e-9))
    assert all(answer.prediction is None and sum(answer.votes.values()) == 20_000 for answer in answers)
    assert len({answer.votes[0] for answer in answers}) > 1


def test_predict_stops_early_and_errs_at_most_at_rate_alpha():
    [clear] = wc.SmoothedClassifier(wall(-9.0), SHIFT).poll_all([CLOUD])
    assert (clear.prediction, clear.votes) == (1, {1: 16})
    # At a tie any answer is an error. The looks share α, or each would add its own.
    answers = list(wc.SmoothedClassifier(wall(0.0), SHIFT).predict_all([CLOUD] * 1500, alpha=0.2))
    assert 0.03 < 1 - answers.count(None) / 1500 <= 0.2


def test_a_model_in_training_mode_runs_in_eval_mode_and_is_left_as_it_was(pointnet, objects):
    own = nn.Sequential(nn.Flatten(), nn.Linear(192, 8), nn.BatchNorm1d(8), nn.Dropout(0.9), nn.Linear(8, 3))
    for model in (own, copy.deepcopy(pointnet)):
        expected = wc.SmoothedClassifier(model.eval(), SHIFT).certify(objects.clouds[0], 100)
        list(model.train().modules())[-1].eval()
        modes, state = [module.training for module in model.modules()], copy.deepcopy(model.state_dict())
        assert wc.SmoothedClassifier(model, SHIFT).certify(objects.clouds[0], 100).votes == expected.votes
        assert [module.training for module in model.modules()] == modes
        torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("cloud", "options", "message"),
    [
        (torch.full((4, 3), math.nan), {}, "NaN"),
        (torch.empty(0, 3), {}, "empty"),
        (torch.ones(4, 2), {}, r"shape \(points, 3\)"),
        ("chair.ply", {}, "a cloud is"),
        (CLOUD, {"alpha": 1.0}, "α must be between"),
        (CLOUD, {"alpha": math.nan}, "α must be between"),
        (CLOUD, {"samples": 5}, "at least 11 are needed"),
        (CLOUD, {"samples": 1e3}, "whole numbers"),
        (CLOUD, {"seed": -1}, "seed must be"),
        (CLOUD, {"radius": 3}, r"at least [\d,]+ are needed"),
        (CLOUD, {"radius": 30}, "no number of samples"),
        (CLOUD, {"radius": -1}, "radius must be positive"),
    ],
)
def test_bad_input_is_refused(cloud, options, message):
    with pytest.raises(wc.WarpcertError, match=message):
        wc.SmoothedClassifier(wall(1), SHIFT).certify(cloud, **options)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("twisting", 0), "σ must be positive"),
        (("twisting", math.inf), "not a finite number"),
        (("rotation-z", 45), "45deg"),
        (("twisting+tapering", 0.3), "one σ for each"),
        (("twisting+shearing", [0.3, 0.3]), "commute"),
        (("twisting+twisting", [0.3, 0.3]), "repeated"),
        (("twisting", 0.3, "papr"), "did you mean 'paper'"),
    ],
)
def test_bad_smoothings_are_refused(arguments, message):
    with pytest.raises(wc.WarpcertError, match=message):
        wc.smoothing_for(*arguments)


def test_noise_that_overflows_is_refused_and_not_voted_on():
    with pytest.raises(wc.WarpcertError, match="normalise the clouds"):
        wc.SmoothedClassifier(wall(1), wc.smoothing_for("tapering", 0.3)).certify(100 * CLOUD)
