"""The command for a GPU, on the stand-in."""

import os
import re
import runpy
import shutil
import sys

import pytest

from tests import standin
from tests.project import ROOT, run

pytestmark = pytest.mark.exhaustive
TRIAL = """
import os
from functools import partial

from benchmarks.common import measuring
from benchmarks.gpu import gpu_rows

def build(name, args):
    return {"raises": lambda: 1 / 0, "dies": lambda: os._exit(1), "works": lambda: None}[name]

if __name__ == "__main__":
    dies, raises, works = (gpu_rows.Row(n, partial(build, n)) for n in ("dies", "raises", "works"))
    assert gpu_rows.table("", [[dies], [raises, works]], measuring.flags("", rounds=2)) == 1
"""


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs Linux, g++")
def test_the_gpu_command_on_the_stand_in(tmp_path):
    flags = ["--device", standin.NAME, "--small", "--out", tmp_path, "--parts", *"123578"]
    printed = run(sys.executable, ROOT / "benchmarks/gpu/run.py", *flags)
    assert (tmp_path / f"{standin.NAME}.md").read_text() == printed
    assert printed.partition("## Summary")[2].count(": passed") == 6
    assert re.search(r'CrossEntropy, `"layer"`, eager \| [\d,.]+ \[', printed)
    for row in ('"isolated", sidegrad, eager', "ViT hints, hooks", "GPT-2 exits, sidegrad"):
        assert re.search(rf"{row} \| [\d,.]+ \[", printed)


def test_a_row_that_fails_or_dies_is_reported_and_the_rest_run(tmp_path):
    (tmp_path / "trial.py").write_text(TRIAL)
    paths = os.pathsep.join([str(ROOT), *sys.path])
    printed = run(sys.executable, tmp_path / "trial.py", env=os.environ | {"PYTHONPATH": paths})
    assert "| raises | FAILED: ZeroDivisionError" in printed
    assert "| dies | FAILED: its process ended" in printed
    assert re.search(r"\| works \| [\d.]+ \[", printed)


SLOW = """
import time

from benchmarks.common import measuring
from benchmarks.gpu import gpu_rows

def slow(args):
    time.sleep(600)

def quick(args):
    return lambda: None

if __name__ == "__main__":
    jobs = [[gpu_rows.Row("ours", quick)], [gpu_rows.Row("peer", slow, compiles=True)]]
    raise SystemExit(gpu_rows.table("", jobs, measuring.flags("", rounds=2)))
"""


def test_a_slow_peer_leaves_our_row_and_makes_the_part_incomplete(tmp_path, monkeypatch):
    (tmp_path / "slow.py").write_text(SLOW)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command, lines = [sys.executable, tmp_path / "slow.py", "--seconds", "30"], []
    verdict = runpy.run_path(str(ROOT / "benchmarks/gpu/run.py"))["run"](
        command, 90, lines.append, "cpu"
    )
    assert verdict.startswith("incomplete")
    assert re.search(r"(?s)\| ours \| [\d.]+ \[.*\| peer \| out of time", "".join(lines))


def test_a_failure_is_named_when_time_runs_out(tmp_path):
    tests = "import time\ndef test_wrong():\n    assert 0\ndef test_slow():\n    time.sleep(600)\n"
    (tmp_path / "test_two.py").write_text(tests)
    command, lines = [sys.executable, "-m", "pytest", "-q", "-p", "tests.conftest"], []
    command += ["--failures-at-once", "--rootdir", tmp_path, tmp_path / "test_two.py"]
    run_part = runpy.run_path(str(ROOT / "benchmarks/gpu/run.py"))["run"]
    assert run_part(command, 20, lines.append, "cpu").startswith("incomplete")
    assert re.search(r"(?s)FAILED \S*test_wrong\n.*1 failed", "".join(lines))
