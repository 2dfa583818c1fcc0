import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import warpcert
from benchmarks import baseline
from tests.helpers import randomised
from warpcert import ops
from warpcert.models import ARCHITECTURES
from warpcert.ops import cpu, devices, fallback
from warpcert.ops.fused import fuse
from warpcert.ops.linear import FrozenLinear, product
from warpcert.ops.pooling import max_of_products
from warpcert.ops.workers import map_batches

CPU = torch.device("cpu")
NUMBA_KERNELS = ["_farthest_points", "_nearest", "_within", "_neighbour_max", "_neighbour_winners", "_edge_rows"]


@pytest.fixture(autouse=True)
def _failures_are_forgotten(monkeypatch):
    monkeypatch.setattr(fallback, "_failed_libraries", set())


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def check_against_the_textbook(name="curvenet"):
    """CurveNet uses every search."""
    network, clouds = randomised(ARCHITECTURES[name].for_training(5, 32)), torch.rand(2, 32, 3) - 0.5
    with torch.no_grad():
        expected = baseline.Baseline(network)(clouds)
        for form in (network, fuse(network, torch.float32)):
            torch.testing.assert_close(form(clouds), expected, atol=1e-4, rtol=1e-4)


def only_warning(caplog):
    [record] = caplog.records
    assert record.levelname == "WARNING" and record.name.startswith("warpcert.ops")
    return record.getMessage()


def run_python(code, **environment):
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | environment, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


@pytest.mark.parametrize("kernel", [name for name in NUMBA_KERNELS if name != "_neighbour_winners"])
def test_a_failing_numba_kernel_gives_the_right_answer_and_one_warning(kernel, monkeypatch, caplog):
    monkeypatch.setattr(cpu, kernel, raising(RuntimeError("no compiler\nand more")))
    check_against_the_textbook()
    assert "Numba failed (no compiler)" in only_warning(caplog)


@pytest.mark.parametrize("kernel", ["_neighbour_winners", "_pooled_gradients"])
def test_training_survives_a_failing_kernel(kernel, monkeypatch, caplog):
    monkeypatch.setattr(cpu, kernel, raising(OSError("disk full")))
    inputs = rows, weight = torch.randn(3, 9, 20, requires_grad=True), torch.randn(33, 20, requires_grad=True)
    found = torch.autograd.grad(max_of_products(rows, weight).square().sum(), inputs)
    torch.testing.assert_close(found, torch.autograd.grad((rows @ weight.T).amax(1).square().sum(), inputs))
    assert "disk full" in only_warning(caplog)


@pytest.mark.parametrize("library, module", [("Numba", "cpu"), ("Triton", "cuda")])
def test_a_library_that_cannot_be_imported_is_done_without(library, module, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, f"warpcert.ops.{module}", None)
    monkeypatch.setattr(devices, "has_triton", lambda device: library == "Triton")
    check_against_the_textbook()
    assert f"{library} failed" in only_warning(caplog)


def test_a_triton_kernel_that_cannot_launch_is_done_without(monkeypatch, caplog):
    cuda = pytest.importorskip("warpcert.ops.cuda")
    monkeypatch.setattr(cuda, "_launch", raising(RuntimeError("Failed to find C compiler")))
    monkeypatch.setattr(devices, "has_triton", lambda device: True)
    check_against_the_textbook("pointnet")
    check_against_the_textbook("pointnet2")
    assert "C compiler" in only_warning(caplog)


@pytest.mark.parametrize("operation", ["_linear_pointwise", "_reorder_linear_weight"])
def test_a_private_pytorch_operation_that_fails_is_done_without(operation, monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.setattr(torch.ops.mkldnn, operation, raising(AttributeError(operation)), raising=False)
    check_against_the_textbook("pointnet")
    assert "oneDNN failed" in only_warning(caplog)


def test_bfloat16_is_not_chosen_if_pytorch_cannot_be_asked(monkeypatch, caplog):
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    monkeypatch.delattr(torch.cpu, "_is_avx512_bf16_supported")
    assert devices.reduced_dtype(CPU) is None and "oneDNN failed" in only_warning(caplog)


def test_running_out_of_memory_or_bad_input_is_not_blamed_on_a_kernel(monkeypatch, caplog):
    monkeypatch.setattr(cpu, "_farthest_points", raising(torch.OutOfMemoryError()))
    with pytest.raises(torch.OutOfMemoryError):
        ops.farthest_points(torch.rand(1, 9, 3), 2)
    with pytest.raises(RuntimeError):
        product(torch.rand(4, 5), torch.rand(6, 7))
    assert not caplog.records and not fallback._failed_libraries


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operations, self.results = set(), set()

    def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
        result = operation(*arguments, **(keywords or {}))
        self.operations.add(operation.name())
        if torch.is_tensor(result):
            self.results.add((result.device.type, result.dtype))
        return result


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_reference_only_calls_no_kernel(name, monkeypatch, caplog):
    for kernel in NUMBA_KERNELS:
        monkeypatch.setattr(cpu, kernel, raising(AssertionError(kernel)))
    monkeypatch.setattr(devices, "has_triton", raising(AssertionError("Triton")))
    with ops.reference_only(), Recorder() as recorder:
        check_against_the_textbook(name)
    assert not caplog.records
    assert all(operation.startswith("aten::") and "eigh" not in operation for operation in recorder.operations)


def test_reference_only_nests_and_reaches_this_threads_batches_but_no_other_thread(monkeypatch):
    def in_workers():
        return map_batches(lambda rows: fallback.is_reference_only(), 1, torch.zeros(4))

    with ThreadPoolExecutor(2) as pool:
        monkeypatch.setattr(torch, "get_num_threads", lambda: 2)
        monkeypatch.setattr("warpcert.ops.workers._pool", lambda *_: pool)
        with ops.reference_only():
            with pytest.raises(KeyError), ops.reference_only():
                raise KeyError
            assert in_workers() == [True] * 4
            assert not pool.submit(fallback.is_reference_only).result()
        assert in_workers() == [False] * 4


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_on_a_device_without_kernels_nothing_goes_to_the_cpu_or_to_float64(name, monkeypatch, caplog):
    """`meta` stands in for such a device. Its tensors have no values, so those that are folded are made up."""
    network = ARCHITECTURES[name].for_training(5, 32).eval().to("meta")
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: torch.ones(tensor.shape, dtype=tensor.dtype))
    autocast = torch.autocast
    monkeypatch.setattr(torch, "autocast", lambda device, enabled: autocast("cpu", enabled=enabled))
    clouds = torch.empty(2, 32, 3, device="meta")
    with torch.no_grad():
        with Recorder() as folding:
            fused = fuse(network, torch.float16)
            fused(clouds)
        with Recorder() as running:
            assert network(clouds).shape == fused(clouds).shape == (2, 5)
    assert ("meta", torch.float64) not in folding.results | running.results
    assert {device for device, _ in running.results} == {"meta"} and not caplog.records


@pytest.mark.parametrize("emulated", [False, True])
def test_bfloat16_layers_round_their_inputs_weights_and_outputs(emulated, monkeypatch, caplog):
    if emulated:
        monkeypatch.setattr(devices, "_has_bfloat16", lambda: False)
    # Whole numbers, so that sums are exact in any order. bfloat16 cannot hold the odd ones above 256.
    rows, weight, bias = (torch.randint(-400, 400, shape).float() for shape in [(50, 16), (24, 16), (24,)])
    expected = (rows.bfloat16().double() @ weight.bfloat16().double().T + bias).relu().bfloat16()
    assert torch.equal(FrozenLinear(weight, bias, 0.0, torch.bfloat16, CPU)(rows), expected) and not caplog.records


def test_a_processor_without_bfloat16_is_recognised_and_can_still_imitate_it():
    code = """if True:
        import torch
        from warpcert import ops
        from warpcert.ops.devices import reduced_dtype
        from warpcert.ops.fused import fuse
        torch.manual_seed(0)
        mlp, rows = ops.MLP([16, 32, 32]).eval(), torch.randn(2, 9, 16)
        found, exact = fuse(mlp, torch.bfloat16)(rows, "max"), mlp(rows, "max")
        assert torch.equal(found, found.bfloat16().float()) and torch.allclose(found, exact, atol=0.03)
        print(reduced_dtype(torch.device("cpu")))
    """
    assert run_python(code, ONEDNN_MAX_CPU_ISA="AVX2") == "None"


def test_numba_compiles_where_no_cache_can_be_written(tmp_path):
    # Files stand where the caches' folders would go, which stops even a user whom permissions do not.
    shutil.copytree(Path(warpcert.__file__).parent, "warpcert", ignore=shutil.ignore_patterns("__pycache__", "bundled"))
    home = tmp_path / "warpcert" / "ops" / "__pycache__"
    home.touch()
    code = """if True:
        import torch
        from warpcert.ops import cpu, farthest_points
        print(farthest_points(torch.tensor([[[0.0, 0, 0], [1, 0, 0], [5, 0, 0]]]), 3).tolist())
        assert cpu._farthest_points.signatures and cpu._farthest_points.stats.cache_path is None
    """
    unwritable = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(home))
    assert run_python(code, PYTHONPATH=str(tmp_path), **unwritable) == "[[0, 2, 1]]"
