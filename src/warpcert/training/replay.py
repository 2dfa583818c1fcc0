"""A training step as a CUDA graph. It is hundreds of small kernels, which Python launches slower than they run."""

from collections.abc import Callable

import torch
from torch import Tensor

#: Libraries make their handles, and the optimiser its state, on first use. Neither may happen while recording.
_ORDINARY_CALLS = 3


class Replayed:
    """`function`, whose arguments must keep their shapes, and which must not wait for the GPU.

    Its result is overwritten by the next call.
    """

    def __init__(self, function: Callable[..., Tensor], device: torch.device) -> None:
        self.function, self.device, self.calls = function, device, 0
        self.stream, self.graph = torch.cuda.Stream(device), torch.cuda.CUDAGraph()

    def __call__(self, *arguments: Tensor) -> Tensor:
        self.calls += 1
        with torch.cuda.device(self.device):
            if self.calls <= _ORDINARY_CALLS:
                return self._on_own_stream(arguments)
            if self.calls == _ORDINARY_CALLS + 1:
                self.arguments = [argument.clone() for argument in arguments]
                with torch.cuda.graph(self.graph, stream=self.stream):
                    self.result = self.function(*self.arguments)
            for recorded, argument in zip(self.arguments, arguments):
                recorded.copy_(argument)
            self.graph.replay()
        return self.result

    def _on_own_stream(self, arguments: tuple[Tensor, ...]) -> Tensor:
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            result = self.function(*arguments)
        torch.cuda.current_stream().wait_stream(self.stream)
        return result
