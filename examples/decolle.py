"""DECOLLE (Kaiser et al. 2020): each spiking layer learns from a fixed readout at each step."""

import argparse
from functools import partial

import torch
import torch.nn.functional as F
from sklearn.datasets import load_digits
from torch import nn

import sidegrad as sg

WIDTH, TIME_STEPS, BURN_IN = 128, 12, 4
MEMBRANE, SYNAPSE, REFRACTORY = 0.7, 0.5, 0.6  # decays


class Spiking(nn.Module):
    """Leaky integrate-and-fire units. A spike's surrogate gradient is that of a sigmoid."""

    def __init__(self, inputs):
        super().__init__()
        self.synapses = nn.Linear(inputs, WIDTH)
        self.reset()

    def reset(self):
        self.trace = self.current = self.refractory = 0

    def forward(self, spikes):
        self.current = SYNAPSE * self.current + (1 - SYNAPSE) * spikes
        self.trace = MEMBRANE * self.trace + (1 - MEMBRANE) * self.current
        potential = 4 * self.synapses(self.trace) - self.refractory
        smooth = potential.sigmoid()
        fired = (potential > 0).to(smooth) + (smooth - smooth.detach())
        self.refractory = REFRACTORY * self.refractory + (1 - REFRACTORY) * fired
        return fired


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(Spiking(64), Spiking(WIDTH))

    def forward(self, spike_trains):
        """The last layer's mean rate. Its state lasts until `reset`."""
        return sum(map(self.layers, spike_trains)) / len(spike_trains)


class Readout(nn.Module):
    """The squared error of a fixed random classifier."""

    def __init__(self):
        super().__init__()
        self.classifier = nn.Linear(WIDTH, 10, bias=False).requires_grad_(False)

    def predict(self, spikes):
        return self.classifier(spikes)

    def forward(self, spikes, labels):
        return F.mse_loss(self.predict(spikes), F.one_hot(labels, 10).to(spikes))


def build(optimizer):
    """Each layer steps after each time step. The state that it carries passes no gradient back."""
    objectives = {"layers.0": Readout(), "layers.1": Readout()}
    return sg.attach(Net(), objectives, reach=sg.Isolated(skips="detach", optimizer=optimizer))


def start(net, images):
    """Spike trains for `images`, on which the net has already run for a while."""
    for layer in net.model.layers:
        layer.reset()
    spike_trains = images.expand(BURN_IN + TIME_STEPS, -1, -1).bernoulli()
    with torch.no_grad():
        net(spike_trains[:BURN_IN])
    return spike_trains[BURN_IN:]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()
    torch.manual_seed(0)
    x, y = (torch.tensor(each, device=args.device) for each in load_digits(return_X_y=True))
    x, net = x.float() / 16, build(partial(torch.optim.Adam, lr=0.005)).to(args.device)
    for batch in torch.randint(1350, (args.steps, 32)):
        net(start(net, x[batch]), local_target=y[batch])  # no backward is left to do
    with torch.no_grad():
        logits = net.objectives["layers.1"].predict(net(start(net, x[1350:])))
    print(f"test accuracy {(logits.argmax(1) == y[1350:]).float().mean():.1%}")


if __name__ == "__main__":
    main()
