"""The command for a GPU, on the stand-in. This is how CI runs the device tests."""

import shutil
import sys

import pytest

from tests import standin
from tests.project import ROOT, run


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux, g++")
def test_the_gpu_command_on_the_stand_in(tmp_path):
    flags = ["--device", standin.NAME, "--small", "--out", tmp_path]
    printed = run(sys.executable, ROOT / "benchmarks/gpu.py", *flags)
    assert (tmp_path / f"{standin.NAME}.md").read_text() == printed
    assert printed.partition("## Summary")[2].count(": passed") == 4
    assert 'sidegrad, "layer"' in printed
