"""Indexing and searches in public PyTorch operations. They define what the kernels of the same names must return."""

import torch
from torch import Tensor

from warpcert.ops.fallback import is_tracing
from warpcert.ops.tiles import map_tiles, tile_size

#: No key is above this.
_TAKEN = 2**31 - 1


def gather(values: Tensor, index: Tensor) -> Tensor:
    """Rows of `values` (batch, points, channels) at `index` (batch, ...)."""
    return rows_at(values.flatten(0, 1), across_clouds(index, values.shape[1]))


def rows_at(rows: Tensor, index: Tensor) -> Tensor:
    """`rows[index]`, which PyTorch copies more slowly."""
    return rows.index_select(0, index.flatten()).view(*index.shape, rows.shape[1])


def across_clouds(index: Tensor, points: int) -> Tensor:
    """Indices into each cloud, as indices into all the batch's points."""
    starts = points * torch.arange(index.shape[0], device=index.device)
    return (index.flatten(1) + starts[:, None]).view(index.shape)


def farthest_points(coordinates: Tensor, count: int) -> Tensor:
    """`coordinates` are (batch, 3, points)."""
    distances = torch.full_like(coordinates[:, 0], torch.inf)
    last = coordinates.new_zeros(coordinates.shape[0], 1, dtype=torch.int64)
    if is_tracing():
        return _farthest_points_as_loop(coordinates, distances, last, count)
    chosen = [last]
    for _ in range(count - 1):
        distances, last = _next_farthest(coordinates, distances, last)
        chosen.append(last)
    return torch.cat(chosen, 1)


def _next_farthest(coordinates: Tensor, distances: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
    """Each point's squared distance from the sample once `last` has joined it, and the point that is then farthest."""
    offsets = coordinates - coordinates.gather(2, last[:, None].expand(-1, 3, -1))
    x, y, z = (offsets * offsets).unbind(1)
    distances = torch.minimum(distances, x + y + z)
    return distances, distances.argmax(1, keepdim=True)


def _farthest_points_as_loop(coordinates: Tensor, distances: Tensor, last: Tensor, count: int) -> Tensor:
    """An export would unroll a Python loop into thousands of nodes."""
    slots = torch.arange(count, device=coordinates.device)

    def unfinished(step: Tensor, distances: Tensor, last: Tensor, chosen: Tensor) -> Tensor:
        return step < count

    def advance(step: Tensor, distances: Tensor, last: Tensor, chosen: Tensor) -> tuple[Tensor, ...]:
        chosen = torch.where(slots == step, last, chosen)
        distances, last = _next_farthest(coordinates, distances, last)
        return step + 1, distances, last, chosen

    start = (slots.new_zeros(()), distances, last, last.repeat(1, count))
    return torch.while_loop(unfinished, advance, start)[-1]


def nearest(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int) -> Tensor:
    """`inner` is (batch, centres, points), and the norms are squared."""
    distances = torch.add(point_norms[:, None], inner, alpha=-2).add_(centre_norms[:, :, None]).clamp_(min=0)
    if is_tracing() or not distances.is_cpu or count == distances.shape[-1]:
        return smallest(distances, count)
    index, tied = _smallest_unless_tied(distances, count)
    if tied.any():
        index[tied] = smallest(distances[tied], count)
    return index


def smallest(values: Tensor, count: int) -> Tensor:
    """`values.argsort(stable=True)[..., :count]`, without sorting. NaN counts as the largest number."""
    values, size = values.nan_to_num(torch.finfo(values.dtype).max), values.shape[-1]
    least = values.topk(count, largest=False).values
    cutoff = least[..., -1:]
    # All that is below the cut-off comes first, then whatever equals it, by position.
    positions = torch.arange(size, dtype=torch.int32, device=values.device)
    priorities = torch.where(values < cutoff, -1, torch.where(values == cutoff, positions, size))
    chosen = priorities.topk(count, largest=False).indices
    ranks = (least[..., None, :] < values.gather(-1, chosen)[..., None]).sum(-1)
    return chosen.gather(-1, (ranks * size + chosen).topk(count, largest=False).indices)


def _smallest_unless_tied(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`smallest` for values that are not negative, and the few rows in which near ties may have made it wrong.

    On a CPU `topk` is slow and integer minima are fast. Such floats order like their bits, and their last few bits can
    make way for a position.
    """
    size, taken = values.shape[-1], count + 1  # One more shows whether the last place is tied.
    keys = values.view(torch.int32)
    members = 8 if size >= 32 * taken else 4
    if size < 12 * taken or size % members:
        least, index = _least_keys(keys, taken, size)
    else:
        # Only the groups with the least minima can matter.
        grouped = keys.unflatten(-1, (members, -1))
        longest = max(size // members, members * taken)
        _, groups = _least_keys(grouped.amin(-2), taken, longest)
        candidates = grouped.gather(-1, groups[..., None, :].expand(-1, -1, members, -1))
        least, place = _least_keys(candidates.flatten(-2), taken, longest)
        member = place // taken
        index = member * (size // members) + groups.gather(-1, place - member * taken)
    tied = (least.diff().amin(-1) <= 0) | (least[..., 0] < 0)  # NaN can have the bits of a negative number.
    return index[..., :count], tied


def _least_keys(keys: Tensor, count: int, longest: int) -> tuple[Tensor, Tensor]:
    """The least keys, less as many last bits as a position below `longest` needs, and their positions."""
    mask = (1 << (longest - 1).bit_length()) - 1
    keys = (keys & ~mask).bitwise_or_(torch.arange(keys.shape[-1], dtype=torch.int32))
    minima = []
    for _ in range(count):
        minima.append(keys.amin(-1, keepdim=True))
        keys.scatter_(-1, (minima[-1] & mask).long(), _TAKEN)
    least = torch.cat(minima, -1)
    return least & ~mask, (least & mask).long()


def within(inner: Tensor, point_norms: Tensor, centre_norms: Tensor, count: int, limit: float) -> Tensor:
    """As `nearest`, for the first points whose squared distance is at most `limit`. An empty ball gets the last."""
    size = inner.shape[-1]
    distances = torch.add(centre_norms[:, :, None], inner, alpha=-2).add_(point_norms[:, None])
    found_so_far = (distances <= limit).cumsum(-1, dtype=torch.int32)
    wanted = torch.arange(1, count + 1, dtype=torch.int32, device=inner.device)
    index = torch.searchsorted(found_so_far, wanted.repeat(inner.shape[0], inner.shape[1], 1))
    return index.where(index < size, index[..., :1].clamp(max=size - 1))


def neighbour_max(values: Tensor, index: Tensor) -> Tensor:
    rows, flat_index = values.flatten(0, 1), across_clouds(index, values.shape[1]).flatten(0, 1)
    size = tile_size(values.device, index.shape[2] * values.shape[2], cpu_values=2**18)
    maxima = map_tiles(lambda tile: rows_at(rows, tile).amax(1), size, flat_index)
    return maxima.view(index.shape[0], index.shape[1], values.shape[2])


def pooled_gradients(rows: Tensor, weight: Tensor, winners: Tensor, upstream: Tensor) -> tuple[Tensor, Tensor]:
    """Gradients of `(rows @ weight.T).amax(1)`, to which only each channel's winning row contributes."""
    d_products = upstream.new_zeros(len(rows), rows.shape[1], len(weight))
    d_products.scatter_(1, winners[:, None], upstream[:, None])
    return (d_products @ weight).to(rows.dtype), d_products.flatten(0, 1).T @ rows.flatten(0, 1).to(weight.dtype)
