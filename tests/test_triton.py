import os
import subprocess
import sys

import pytest
import torch

from tests.helpers import ROOT

pytest.importorskip("triton")


def run_case(*arguments, interpret):
    environment = {**os.environ, "TRITON_INTERPRET": str(int(interpret))}
    command = [sys.executable, "-m", "tests.triton_cases", *arguments]
    result = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return result.stdout


@pytest.mark.parametrize("case", ["indices", "pooled", "edges", "networks"])
def test_kernels_match_the_plain_layers(case):
    run_case(case, interpret=not torch.cuda.is_available())


def test_kernels_compile_for_hopper_and_use_its_tensor_cores():
    lines = run_case("compiles", "pointnet", "pointnet2", "dgcnn", interpret=False).splitlines()
    assert all(line.endswith("True") for line in lines if "pooled_chain" in line)
