import shutil
import subprocess
import sys

import pytest
import torch
from support import ROOT


@pytest.mark.skipif(not (shutil.which("cc") and torch.version.cuda), reason="needs cc and torch's CUDA build")
def test_the_cuda_branches_on_a_simulated_gpu():
    words = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "support.simulated_gpu"
    done = subprocess.run([*words, "tests/on_a_simulated_gpu.py"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
