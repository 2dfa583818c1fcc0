import pytest

import warpcert as wc
from tests.helpers import MODELNET, ROOT, needs_shared
from warpcert.checkpoints import BUNDLED
from warpcert.inference import Classifier

PLAIN = ["pointnet", "pointnet2", "dgcnn", "curvenet"]
ROBUST = ["twisting", "rotation-xyz", "tapering", "affine-nt", "twisting+tapering+rotation-z"]


def test_all_are_there_within_30_mb_and_the_plain_ones_share_a_recipe():
    assert set(BUNDLED) == {*PLAIN, *(f"robust-{name.replace('+', '-')}" for name in ROBUST), "robust-scan"}
    assert sum(path.stat().st_size for path in BUNDLED.values()) <= 30e6
    assert (
        len({wc.load_model(name).card.training["command"].replace(f"--architecture {name}", "") for name in PLAIN}) == 1
    )
    assert [wc.load_model(f"robust-{name.replace('+', '-')}").card.noise.deformation for name in ROBUST] == ROBUST


@pytest.mark.parametrize("name", BUNDLED)
def test_the_manual_shows_each_card(name):
    facts = wc.load_model(name).card.training
    assert (
        f"| `{name}` | {facts['test_accuracy']:.1%} | `{facts['command']}` |"
        in (ROOT / "docs" / "models.md").read_text()
    )
    assert "academic research only" in facts["terms"]


@needs_shared
@pytest.mark.parametrize("name", BUNDLED)
def test_each_cards_accuracy_is_true(name):
    network = wc.load_model(name)
    data = wc.load_dataset(MODELNET, points=network.card.points)
    accuracy = (Classifier(network)(data.points) == data.labels).mean()
    assert accuracy == pytest.approx(network.card.training["test_accuracy"], abs=0.001)
    assert name not in PLAIN or accuracy >= 0.84


@needs_shared
@pytest.mark.parametrize("name", BUNDLED)
def test_each_model_takes_a_quarter_turn_and_a_mirror(name):
    network = wc.load_model(name)
    data = wc.load_dataset(MODELNET, points=network.card.points)
    accuracy = (Classifier(network)(data.points[..., [1, 0, 2]]) == data.labels).mean()
    assert accuracy >= network.card.training["test_accuracy"] - 0.02
