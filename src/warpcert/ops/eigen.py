"""Eigenvectors of symmetric 3×3 matrices."""

import torch
from torch import Tensor

from warpcert.ops.devices import is_recording
from warpcert.ops.fallback import kernel_or_reference
from warpcert.ops.reference import smallest
from warpcert.ops.tiles import map_tiles

#: cuSOLVER fails on batches of about 32,000.
_MOST_MATRICES = 2**14
#: The error is squared in each sweep, and this many take it below float64's rounding.
_SWEEPS = 5


def eigenvectors(matrices: Tensor) -> Tensor:
    """For (batch, 3, 3), unit columns in the order of rising eigenvalues, each with a sum that is not negative."""
    vectors = kernel_or_reference("torch.linalg.eigh", lambda: _by_library(matrices), lambda: _by_jacobi(matrices))
    # An eigenvector's sign is the method's choice, and must not differ from one device to another.
    return vectors.where(vectors.sum(1, keepdim=True) >= 0, -vectors)


def _by_library(matrices: Tensor) -> Tensor | None:
    if matrices.device.type not in ("cpu", "cuda") or is_recording(matrices):
        return None
    return map_tiles(lambda tile: torch.linalg.eigh(tile).eigenvectors, _MOST_MATRICES, matrices)


def _by_jacobi(matrices: Tensor) -> Tensor:
    """A fixed number of Jacobi rotations, in operations that ONNX and every device have."""
    largest = matrices.abs().amax((1, 2), keepdim=True)
    matrices = matrices / largest.clamp(min=torch.finfo(matrices.dtype).tiny)  # So that no square overflows.
    vectors = torch.eye(3, dtype=matrices.dtype, device=matrices.device)
    for _ in range(3 * _SWEEPS):
        rotation = _rotation(matrices)
        matrices, vectors = rotation.mT @ matrices @ rotation, vectors @ rotation
    order = smallest(matrices.flatten(1)[:, ::4], 3)
    return vectors.gather(2, order[:, None].expand(-1, 3, -1))


def _rotation(matrices: Tensor) -> Tensor:
    """It zeroes the entry between the first two axes, then cycles the axes, so that each pair gets its turn."""
    gap, coupling = matrices[:, 1, 1] - matrices[:, 0, 0], 2 * matrices[:, 0, 1]
    # The smaller of the two angles that do it. Below the floor the squares underflow, and no turn is needed.
    denominator = (gap.abs() + (gap * gap + coupling * coupling).sqrt()).clamp(min=1e-18)
    tangent = torch.where(gap < 0, -coupling, coupling) / denominator
    cos = (1 + tangent * tangent).rsqrt()
    sin, zero, one = tangent * cos, torch.zeros_like(cos), torch.ones_like(cos)
    return torch.stack([sin, zero, cos, cos, zero, -sin, zero, one, zero], 1).view(-1, 3, 3)
