"""The reproductions of published results, on a few images of noise."""

from functools import partial
from pathlib import Path

import pytest
import torch

from recipes.published import loop, mono_forward, softhebb


@pytest.fixture(autouse=True)
def narrow(monkeypatch):
    monkeypatch.setattr(mono_forward, "WIDTH", 8)
    monkeypatch.setattr(softhebb, "build", partial(softhebb.build, (4, 4, 4)))


@pytest.mark.parametrize(("paper", "rows"), [("dgl", 2), ("softhebb", 1), ("mono-forward", 2)])
def test_each_prints_its_figure_beside_the_published_one(recipe, folder, paper, rows):
    printed = recipe(f"cifar10 {paper}", "--data", folder, "--epochs", 1)
    assert printed.startswith(f"{paper}: ")
    assert "; published: " in printed
    assert printed.count("% of the test images") == rows


def test_an_interrupted_run_resumes_to_the_same_state(recipe, folder, monkeypatch):
    run = partial(recipe, "cifar10 mono-forward", "--data", folder, "--epochs", 14)
    run("--methods", "mono-forward", "--out", "unbroken")
    calls, evaluate = [], loop.evaluate

    def interrupting(*arguments):
        calls.append(None)
        if len(calls) == 5:  # in the second layer's second epoch
            raise KeyboardInterrupt
        return evaluate(*arguments)

    monkeypatch.setattr(loop, "evaluate", interrupting)
    with pytest.raises(KeyboardInterrupt):
        run("--methods", "mono-forward")
    run("--methods", "mono-forward")
    first, second = (torch.load(next(Path(o).rglob("layer2.pt"))) for o in ("unbroken", "out"))
    torch.testing.assert_close(second[:3], first[:3], rtol=0, atol=0)
    assert len(calls) == 3 * 3 + 2


def test_patience_counts_the_epochs_since_the_lowest_loss():
    history = [(loss, 0) for loss in (3, 2, 2.5, 2, 1)]
    found = [mono_forward.has_stalled(history[:n], patience=2) for n in range(6)]
    assert found == [False, False, False, False, True, False]
