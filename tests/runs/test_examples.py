import copy
import re
import runpy

import pytest
import torch
import torch.nn.functional as F

from tests.project import ROOT


def percentages(text):
    return list(map(float, re.findall(r"([\d.]+)%", text)))


@pytest.mark.exhaustive
def test_simclr_learns_features(example):
    before, after = percentages(example("simclr.py", "--steps", 60))
    assert after > before + 5


def test_decolle_learns(example):
    assert percentages(example("decolle.py", "--steps", 30))[0] > 70


@pytest.mark.usefixtures("float64")
def test_decolle_is_the_three_factor_rule():
    """The update is the readout's error, times the surrogate slope, times the input's trace."""
    script = runpy.run_path(str(ROOT / "examples/decolle.py"))
    net = script["build"](lambda parameters: torch.optim.SGD(parameters, 20.0))
    layers = [copy.deepcopy(layer.synapses).requires_grad_(False) for layer in net.model.layers]
    spike_trains, labels = torch.rand(6, 5, 64).bernoulli(), torch.arange(5)
    for part in spike_trains.chunk(2):
        net(part, local_target=labels)

    membrane, synapse, refractory = (script[name] for name in ("MEMBRANE", "SYNAPSE", "REFRACTORY"))
    states = [(0, 0, 0)] * 2
    for spikes in spike_trains:
        for i, (layer, readout) in enumerate(zip(layers, net.objectives.values(), strict=True)):
            q, p, r = states[i]
            q = synapse * q + (1 - synapse) * spikes
            p = membrane * p + (1 - membrane) * q
            u = 4 * layer(p) - r
            spikes, matrix = (u > 0).double(), readout.classifier.weight
            states[i] = q, p, refractory * r + (1 - refractory) * spikes
            error = 2 * (spikes @ matrix.T - F.one_hot(labels, 10)) @ matrix / 50
            factor = 4 * error * u.sigmoid() * (1 - u.sigmoid())
            layer.weight -= 20 * factor.T @ p
            layer.bias -= 20 * factor.sum(0)
    torch.testing.assert_close(
        list(net.model.parameters()), [p for each in layers for p in each.parameters()]
    )
