import warnings
from collections import Counter

import pytest
import torch

from tests.programs.checking import check
from tests.programs.drawing import Program


@pytest.mark.device
@pytest.mark.parametrize(("first", "runs"), [(0, False), (100, False), (200, True)])
def test_random_programs(first, runs, device):
    if torch.__version__ < "2.12":  # it also warns for a plain weight.to(another_device)
        warnings.filterwarnings("ignore", "The AccumulateGrad node's stream does not match")
    devices = ["cpu"]
    if device.type != "cpu":
        devices += [f"{device.type}:{i}" for i in range(min(2, torch.accelerator.device_count()))]
    outcomes, count = Counter(), 100 if device.type == "cpu" else 50
    for seed in range(first, first + count):
        try:
            outcomes[check(seed, devices, runs=runs)] += 1
        except Exception as error:
            error.add_note(f"Seed {seed}.")
            raise
    assert outcomes["exact"] >= 0.7 * count


@pytest.mark.parametrize("seed", [739, 2249, 2279, 2961, 5283, 84081])
def test_programs_with_rare_turns(seed):
    """Shared state around cuts, and terms on a branch that leaves their block."""
    assert check(seed, ["cpu"]) == ("refused" if seed == 84081 else "exact")


@pytest.mark.parametrize(
    "seed", [0, 2, 3, 16, 18, 47, 54, 63, 79, 112, 129, 182, 184, 426, 580, 1524, 1701]
)
@pytest.mark.exhaustive
def test_compiled_programs(seed):
    """Among them are checkpoints between graphs, and kernels that overwrite what they saved."""
    assert check(seed, ["cpu"], compiled=True) == "exact"


@pytest.mark.parametrize("seed", range(1, 7))
@pytest.mark.exhaustive
def test_compiled_programs_with_views_and_joined_runs(seed):
    assert check(seed, ["cpu"], compiled=True, runs=True) in ("exact", "refused")


def test_a_large_output_that_is_not_copied_is_caught(monkeypatch):
    monkeypatch.setattr(torch, "_lazy_clone", lambda tensor: tensor)
    with pytest.raises((AssertionError, RuntimeError), match=r"not close|inplace operation"):
        [check(seed, ["cpu"]) for seed in range(100)]


def test_a_wrong_reach_is_caught(monkeypatch):
    """Of the two builds of each program, the oracle's gets other reaches."""
    built, draw = [], Program.__init__

    def spoil(self, *args):
        draw(self, *args)
        built.append(self)
        if len(built) % 2 == 0:
            self.reaches = {n: r.replace("layer", "upstream") for n, r in self.reaches.items()}

    monkeypatch.setattr(Program, "__init__", spoil)
    with pytest.raises(AssertionError, match="not close"):
        [check(seed, ["cpu"]) for seed in range(20)]
