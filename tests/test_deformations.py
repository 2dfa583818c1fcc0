from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import warpcert as wc
from tests.helpers import Rule
from warpcert.assumptions import check_deformation
from warpcert.deformations import DEFORMATIONS


def euler(axes):
    return lambda p, v: Rotation.from_euler(axes, v if len(v) > 1 else v[0]).apply(p)


def in_the_plane(factor):
    def formula(p, v):
        moved = (p[:, 0] + 1j * p[:, 1]) * factor(p[:, 2], *v)
        return np.stack([moved.real, moved.imag, p[:, 2]], 1)

    return formula


FORMULAS = {
    **{f"rotation-{axes}": euler(axes) for axes in ("x", "y", "z", "xz", "xyz")},
    "translation": lambda p, v: p + v,
    "scaling": lambda p, v: p * np.exp(v),
    "shearing": lambda p, v: p @ np.array([[1, 0, v[0]], [0, 1, v[1]], [0, 0, 1]]).T,
    "twisting": in_the_plane(lambda z, gamma: np.exp(1j * gamma * z)),
    "tapering": in_the_plane(lambda z, a, b: 1 + (a**2 / 2 + b) * z),
    "affine-nt": lambda p, v: p @ (np.eye(3) + v.reshape(3, 3)).T,
    "affine": lambda p, v: p @ (np.eye(3) + v[:9].reshape(3, 3)).T + v[9:],
    "gaussian-noise": lambda p, v: p + v.reshape(-1, 3),
    "jitter": lambda p, v: p + v.reshape(-1, 3),
    "twisting+tapering+rotation-z": in_the_plane(
        lambda z, t, a, b, g: np.exp(1j * (t * z + g)) * (1 + (a**2 / 2 + b) * z)
    ),
}


@pytest.mark.parametrize("name", [*DEFORMATIONS, "twisting+tapering+rotation-z"])
def test_batches_match_an_independent_formula_and_have_gradients(name):
    deformation = wc.deformation_for(name)
    points = torch.randn(4, 7, 3, dtype=torch.float64, requires_grad=True)
    parameters = torch.randn(4, deformation.size(7), dtype=torch.float64, requires_grad=True)
    expected = [FORMULAS[name](p, v) for p, v in zip(points.detach().numpy(), parameters.detach().numpy())]
    np.testing.assert_allclose(deformation(points, parameters).detach(), expected, atol=1e-12)
    assert torch.autograd.gradcheck(deformation, (points, parameters), fast_mode=True)


@pytest.mark.parametrize("deformation", DEFORMATIONS.values(), ids=DEFORMATIONS)
def test_exactly_the_additive_ones_pass_the_check(deformation):
    claimed = replace(deformation, name="own", additive=True)
    if deformation.additive:
        check_deformation(claimed, [0.3])
    else:
        with pytest.raises(wc.WarpcertError, match="declared additive"):
            check_deformation(claimed, [0.3])


def test_names_from_3deformrs_and_near_misses():
    names = ["RotationZ", "RotationXYZ", "AffineNoTranslation", "GaussianNoise", "Rotation_X"]
    assert [wc.deformation_for(name).name for name in names] == [
        "rotation-z",
        "rotation-xyz",
        "affine-nt",
        "gaussian-noise",
        "rotation-x",
    ]
    with pytest.raises(wc.WarpcertError, match="did you mean 'twisting'"):
        wc.deformation_for("twsting")


def test_a_users_deformation_gets_the_input_guarantee_only_if_it_is_additive():
    def stretch(x, y, z, s):
        return x, y, z * s.exp()

    def scale(x, y, z, s):
        return x, y, z * (1 + s)

    model, cloud = Rule(lambda clouds: clouds[:, 0, 2] > 0.5), torch.ones(4, 3)
    certificate = wc.SmoothedClassifier(
        model, wc.smoothing_for(wc.define_deformation("stretch", stretch, additive=True), 0.4)
    ).certify(cloud)
    assert certificate.guarantee == "input" and 0.5 < certificate.radius < np.log(2)
    assert wc.smoothing_for(wc.define_deformation("stretch", stretch), 0.4).guarantee == "parameter"
    with pytest.raises(wc.WarpcertError, match="δ then ε differs"):
        wc.define_deformation("scale", scale, additive=True)
    with pytest.raises(wc.WarpcertError, match="δ then ε differs"):
        wc.smoothing_for(wc.Deformation("twisting", scale, ("s",), additive=True), 0.4)


def test_ones_own_deformation_may_be_called_scaling_and_is_not_taken_for_the_built_in_one():
    own = wc.define_deformation("scaling", lambda x, y, z, s: ((1 + s) * x, (1 + s) * y, (1 + s) * z))
    assert (wc.smoothing_for(own, 0.1).guarantee, wc.smoothing_for("scaling", 0.1).guarantee) == ("parameter", "input")
