"""Run by test_triton.py in a process of its own, because Triton reads TRITON_INTERPRET when it is imported."""

import sys
from contextlib import contextmanager

import torch

from benchmarks import baseline
from tests.helpers import randomised
from warpcert import ops
from warpcert.models import ARCHITECTURES
from warpcert.ops import cuda, devices, fallback, triton_kernels
from warpcert.ops.fused import fuse

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def use_triton():
    """Without a GPU, send CPU tensors to the Triton kernels."""
    if DEVICE == "cpu":
        devices.has_triton = lambda device: True


def indices():
    points = torch.randn(3, 45, 3)

    def run(points):
        centres = ops.gather(points, ops.farthest_points(points, 11))
        near = ops.nearest_neighbours(points, 7)
        balls, empty_balls = (ops.ball_query(points, centres + shift, 1.1, 6) for shift in (0, 99))
        return centres, near, balls, empty_balls, ops.neighbour_max(points.repeat(1, 1, 23), near)

    expected = run(points)
    use_triton()
    for found, wanted in zip(run(points.to(DEVICE)), expected):
        assert torch.equal(found.cpu(), wanted)
    # Past the kernels' limit the references take over, on the same device.
    cuda._REGISTER_POINTS, triton_kernels.select, triton_kernels.farthest_points = 44, None, None
    for found, wanted in zip(run(points.to(DEVICE)), expected):
        assert found.device.type == DEVICE and torch.equal(found.cpu(), wanted)


def pooled():
    use_triton()
    for widths, options, pooling, size in [
        ([3, 64, 64, 64, 128, 1024], {}, "max", 300),
        ([3, 20, 150], {}, "mean", 21),
        ([40, 100], {"slope": 0.2}, "both", 70),
        ([259, 256, 512, 64], {"norm": "after"}, "max", 33),
        ([64, 128, 40], {"last_slope": 1.0}, "max", 5),
    ]:
        mlp, rows = randomised(ops.MLP(widths, **options)).to(DEVICE), torch.randn(3, size, widths[0], device=DEVICE)
        fused = fuse(mlp, torch.float16)
        assert fused.chain(cuda)
        torch.testing.assert_close(fused(rows, pooling), mlp(rows, pooling), atol=0.02, rtol=0.01)
        torch.testing.assert_close(fuse(mlp, torch.float32)(rows, pooling), mlp(rows, pooling), atol=1e-4, rtol=1e-4)
        rows[1, -1] = 1e7
        assert fused(rows, pooling).isfinite().all(1).tolist() == [True, False, True]


def edges():
    points, features, residual = (torch.randn(2, 30, width, device=DEVICE) for width in (3, 5, 24))
    index = ops.ball_query(points, points, 1.5, 12)
    use_triton()
    for options, pooling, extra in [
        ({}, "max", None),
        ({"norm": "after"}, "max", None),
        ({"slope": 0.2}, "mean", residual),
        ({}, "both", None),
    ]:
        layer = randomised(ops.EdgeMLP(ops.MLP([8, 24, 96, 40], **options), pooling)).to(DEVICE)
        fused, inputs = fuse(layer, torch.float16), (points, points, index, features, extra)
        assert fused.mlp.chain(cuda)
        torch.testing.assert_close(
            fused(*inputs), baseline.EdgeConvolutions(layer).eval()(*inputs), atol=0.02, rtol=0.01
        )


def networks():
    clouds = torch.rand(2, 16, 3) - 0.5
    models = [randomised(kind.for_training(5, 16)) for kind in ARCHITECTURES.values()]
    expected = [model(clouds) for model in models]
    use_triton()
    for model, wanted in zip(models, expected):
        found = fuse(model.to(DEVICE), torch.float16)(clouds.to(DEVICE)).cpu()
        torch.testing.assert_close(found, wanted, atol=0.01 * float(wanted.abs().max()), rtol=0)


def compiles():
    """Compile for an H100 each kernel that the full-size networks launch, in place of launching it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import mangle_type

    compiled, current_device_is_that_of = {}, []

    @contextmanager
    def device_of(tensor):
        current_device_is_that_of.append(tensor)
        yield
        current_device_is_that_of.pop()

    torch.cuda.device_of = device_of

    class Compiler:
        def __init__(self, kernel):
            self.kernel = kernel

        def __getitem__(self, grid):
            return self.compile

        def compile(self, first, **options):
            assert current_device_is_that_of[-1] is first
            given = {p: first if p.num == 0 else options.pop(p.name) for p in self.kernel.params}
            constants = {p.name: value for p, value in given.items() if p.is_constexpr or value is None}
            signature = {
                p.name: "constexpr" if p.name in constants else mangle_type(value) for p, value in given.items()
            }
            aligned = {(p.num,): [["tt.divisibility", 16]] for p, value in given.items() if torch.is_tensor(value)}
            key = (self.kernel.__name__, *constants.values())
            if key not in compiled:
                source = triton.compiler.ASTSource(self.kernel, signature, constants, aligned)
                compiled[key] = triton.compile(source, target=GPUTarget("cuda", 90, 32), options=options)
            for value in given.values():  # Nothing ran, so indices must be made safe to use.
                if torch.is_tensor(value) and value.dtype == torch.int64:
                    value.zero_()

    for name in ("pooled_chain", "farthest_points", "select", "neighbour_max"):
        setattr(cuda.triton_kernels, name, Compiler(getattr(triton_kernels, name)))
    devices.has_triton = lambda device: True
    for name in sys.argv[2:]:
        architecture, _, dtype = name.partition("/")
        network = ARCHITECTURES[architecture].for_training(40, 1024).eval()
        fuse(network, getattr(torch, dtype or "float16"))(torch.rand(1, 1024, 3))
    assert {key[0] for key in compiled} == {"pooled_chain", "farthest_points", "select", "neighbour_max"}
    for key, kernel in compiled.items():
        print(key, kernel.metadata.shared, "wgmma" in kernel.asm["ptx"])
        assert kernel.asm["cubin"] and kernel.metadata.shared <= 227 * 1024


if __name__ == "__main__":
    torch.manual_seed(0)
    with torch.no_grad():
        globals()[sys.argv[1]]()
    assert not fallback._failed_libraries, "a reference answered for a kernel"
