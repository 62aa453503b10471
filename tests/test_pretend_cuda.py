"""test_gpu.py on a pretend CUDA device, which changes torch for good and so needs a process of its own."""

import os
import re
import subprocess
import sys

import pytest
import torch
from methods import ROOT


@pytest.mark.slow
@pytest.mark.skipif(torch.version.cuda is not None, reason="the pretend device needs a CPU build of torch")
@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="the pretend device is written for torch 2.13")
@pytest.mark.parametrize("part", ["a_step_equals", "not a_step_equals"])
def test_the_cuda_paths(part):
    command = ["-m", "pytest", "-p", "pretend", "-m", "gpu and not real_gpu", "-k", part, "tests/test_gpu.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "tests/pretend_cuda")}
    done = subprocess.run([sys.executable, *command], capture_output=True, text=True, cwd=ROOT, env=environment)
    if done.returncode == 77:
        pytest.skip(done.stderr.splitlines()[-1])
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\d\d passed", done.stdout) and "needs CUDA" not in done.stdout
