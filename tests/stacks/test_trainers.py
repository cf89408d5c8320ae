"""The trainer examples take the steps that plain float64 autograd takes."""

import os
import runpy
import sys
from importlib.util import find_spec

import pytest
import torch
import torch.nn.functional as F

from tests import oracles
from tests.project import ROOT, run
from tests.stacks.ranks import loopback
from tests.stacks.routes import assert_close

pytestmark = pytest.mark.exhaustive
FOLDER = ROOT / "examples/trainers"


def by_hand(state, batches, per_step, rate):
    own = {key: t.double().requires_grad_() for key, t in state.items()}

    def layer(name, x):
        return F.linear(x, own[f"{name}.weight"], own[f"{name}.bias"])

    def loss(x, y):
        total, x = 0, x.double()
        for i in (0, 2):
            z = layer(f"objectives./{i}.head", layer(f"model.{i}", x.detach()))
            total, x = total + 0.5 * oracles.contrast(z, y, 0.1), layer(f"model.{i}", x).tanh()
        return total + F.cross_entropy(layer("model.4", x), y)

    for first in range(0, len(batches), per_step):
        total = sum(loss(*batch) for batch in batches[first : first + per_step]) / per_step
        grads = torch.autograd.grad(total, list(own.values()))
        own = {key: t - rate * grad for (key, t), grad in zip(own.items(), grads, strict=True)}
    return own


def on_two_ranks(command, folder):
    """A command and an environment. The ranks meet through files, and talk over loopback."""
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-conf=store_type=file"]
    launch += [f"--rdzv-endpoint={folder}/agents"]
    env = os.environ | dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], loopback())
    env["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"
    return [*launch, *command, f"--init-method=file://{folder}/ranks"], env


def test_the_pipeline_learns(tmp_path):
    command, env = on_two_ranks([FOLDER / "with_pipeline.py"], tmp_path)
    assert float(run(sys.executable, *command, env=env).split("accuracy ")[1][:4]) > 80


@pytest.mark.parametrize("trainer", ["torchrun", "lightning", "accelerate"])
def test_the_gradient_scale_and_the_log(trainer, tmp_path):
    command = [FOLDER / f"with_{trainer}.py", "--save", tmp_path / "state.pt"]
    ranks, env = 1, dict(os.environ)
    if trainer == "torchrun":
        ranks, (command, env) = 2, on_two_ranks(command, tmp_path)
    elif find_spec(trainer) is None:
        pytest.skip(f"needs {trainer}")
    output = run(sys.executable, *command, cwd=tmp_path, env=env)
    assert "'loss/0': " in output

    with torch.device("cpu"):
        task = runpy.run_path(str(FOLDER / f"with_{trainer}.py"))
        start = {key: t.detach() for key, t in task["build_net"]().named_parameters()}
        right = by_hand(start, task["batches"](), ranks * task["ACCUMULATE"], task["RATE"])
    found = torch.load(tmp_path / "state.pt", "cpu")
    assert_close(*([end[key] - start[key] for key in start] for end in (found, right)), 0.05)
