import math
import operator

import numpy as np
import pytest
import torch

import warpcert as wc
from warpcert.deformations import Deformation
from warpcert.verification.derivatives import derivative_bounds


def bounds_of(height):
    """Of z ↦ height(z, s), at z = 3 and for |s| ≤ 0.5: the bounds on its first and second derivatives."""
    deformation = Deformation("own", lambda x, y, z, s: (x, y, height(z, s)), ("s",))
    points, reach = torch.full((1, 1, 3), 3.0, dtype=torch.float64), torch.tensor([[0.5]], dtype=torch.float64)
    first, second, _ = derivative_bounds(deformation, points, reach)
    return float(first[0, 0, 2]), float(second[0, 0, 2])


def with_a_way_out(z, s):
    try:
        return z + s.square()
    except Exception:
        return z


SUPPORTED = {
    "sum": (lambda z, s: 1 + z + s + 2, 1, 0),
    "difference": (lambda z, s: 1 - (z - s) - 2, 1, 0),
    "signs": (lambda z, s: -(+s), 1, 0),
    "product": (lambda z, s: -2 * z * s * s, 6, 12),
    "division": (lambda z, s: z * s / -4, 0.75, 0),
    "numpy numbers": (lambda z, s: np.float64(2) * s * np.int64(3) / np.float32(7) + np.pi, 6 / 7, 0),
    "tensor number": (lambda z, s: s * torch.tensor(-2.0) / torch.tensor(4), 0.5, 0),
    "sin": (lambda z, s: s.sin() + torch.sin(s), 2, 1),
    "cos": (lambda z, s: s.cos() + torch.cos(s), 1, 2),
    "exp": (lambda z, s: s.exp() + torch.exp(s), 2 * math.exp(0.5), 2 * math.exp(0.5)),
    "torch arithmetic": (lambda z, s: torch.div(torch.sub(torch.add(torch.mul(z, s), 1), torch.neg(s)), 2), 2, 0),
    "builtin sum": (lambda z, s: sum([z, s, s]), 2, 0),
    "constant": (lambda z, s: 4.0, 0, 0),
}
REFUSED = {
    "==": lambda z, s: z + s * (z == 0),
    "reflected ==": lambda z, s: z + s * operator.eq(0, z),
    "!=": lambda z, s: z + s * (z != 0),
    "<": lambda z, s: z + s * (z < 0),
    ">=": lambda z, s: z + s * (z >= s),
    "in a list": lambda z, s: z + s * (z in [0, 1]),
    "max": lambda z, s: max(z, s),
    "truth": lambda z, s: z if s else -z,
    "or": lambda z, s: z or s,
    "hash": lambda z, s: z + s * (z in {0}),
    "float": lambda z, s: z * float(s),
    "int": lambda z, s: z * int(s),
    "math": lambda z, s: z * math.sin(s),
    "method": lambda z, s: z * s.sqrt(),
    "attribute": lambda z, s: z * s.value,
    "attribute with a default": lambda z, s: z + s * getattr(z, "ndim", 0),
    "hasattr": lambda z, s: z.clamp(max=s) if hasattr(z, "clamp") else z,
    "caught refusal": with_a_way_out,
    "index": lambda z, s: z[0] + s,
    "len": lambda z, s: len(z) * s,
    "abs": lambda z, s: abs(s),
    "power": lambda z, s: s**2,
    "division by a variable": lambda z, s: z / s,
    "reciprocal": lambda z, s: 1 / s,
    "division by zero": lambda z, s: s / 0,
    "division by a tiny number": lambda z, s: s / 1e-320,
    "division by infinity": lambda z, s: s / math.inf,
    "in place": lambda z, s: operator.iadd(z, s),
    "alpha": lambda z, s: torch.add(z, s, alpha=100),
    "third argument": lambda z, s: torch.add(z, 100, s),
    "rounding mode": lambda z, s: torch.div(s, 2, rounding_mode="floor"),
    "out": lambda z, s: torch.sin(s, out=z),
    "keyword input": lambda z, s: torch.sin(input=s),
    "method argument": lambda z, s: s.sin(2),
    "other torch function": lambda z, s: torch.tanh(s),
    "namesake": lambda z, s: torch.exp_(s),
    "second place": lambda z, s: torch.div(torch.tensor(1.0), s),
    "tensor first": lambda z, s: torch.tensor(2.0) * s,
    "in a stack": lambda z, s: torch.stack([z, s]).sum(0),
    "as a tensor": lambda z, s: torch.as_tensor(s),
    "numpy function": lambda z, s: s * np.max(z),
    "numpy array": lambda z, s: s * np.asarray(z).max(),
    "numpy ufunc": lambda z, s: np.sign(s),
    "nan": lambda z, s: s * math.nan,
    "infinity": lambda z, s: s + math.inf,
    "complex": lambda z, s: s * 1j,
    "text": lambda z, s: s * "2",
    "vector": lambda z, s: s * torch.ones(3),
    "array": lambda z, s: np.ones(1) * s,
    "no result": lambda z, s: None,
    "its own error": lambda z, s: {}["missing"],
}


@pytest.mark.parametrize("name", SUPPORTED)
def test_what_the_docs_promise_gets_the_bounds_worked_out_by_hand(name):
    height, first, second = SUPPORTED[name]
    assert bounds_of(height) == pytest.approx((first, second), rel=1e-8)


@pytest.mark.filterwarnings("ignore:This overload of add")
@pytest.mark.parametrize("name", REFUSED)
def test_all_else_is_refused(name):
    with pytest.raises(wc.WarpcertError, match="cannot bound own"):
        bounds_of(REFUSED[name])


def test_verify_does_not_prove_a_deformation_that_compares(pointnet, objects):
    lift = wc.define_deformation("lift", lambda x, y, z, s: (x, y, z + (z == 0) * (100 * s).sin()))
    with pytest.raises(wc.WarpcertError, match="cannot bound lift.*comparison"):
        wc.verify(pointnet, objects.clouds[0], lift, bound=0.01)
