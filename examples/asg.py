"""wav2letter's ASG criterion (Collobert et al. 2016), which learns its transitions in backward."""

import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg

IMPOSSIBLE = -1e30  # unlike -inf, it has a gradient


def asg_loss(emissions, transitions, targets, frames, lengths):
    """Each sample's log-sum-exp over all paths, less that over the paths that spell its target.

    `emissions` is (samples, frames, labels), and `transitions[new, old]` scores a step. `targets`
    is (samples, letters). Both are padded: `frames` and `lengths` give each sample's true sizes.
    """
    in_target = torch.arange(targets.shape[1], device=targets.device) < lengths[:, None]
    in_time = torch.arange(emissions.shape[1], device=frames.device) < frames[:, None]
    if ((lengths < 1) | (lengths > frames) | (frames > emissions.shape[1])).any():
        raise ValueError("Expected 1 <= lengths <= frames <= the frames of emissions.")
    if ((targets.diff() == 0) & in_target[:, 1:]).any():
        raise ValueError("ASG has no blank. Spell a doubled letter with a label for repetition.")
    targets, emissions = targets.where(in_target, 0), emissions.where(in_time[..., None], 0)
    letters = emissions.gather(2, targets[:, None].expand(-1, emissions.shape[1], -1))
    stay, move = transitions[targets, targets], transitions[targets[:, 1:], targets[:, :-1]]

    every = emissions[:, 0]  # by the label that a path ends in
    spelled = F.pad(letters[:, 0, :1], (0, targets.shape[1] - 1), value=IMPOSSIBLE)  # by its letter
    for t in range(1, emissions.shape[1]):
        going = in_time[:, t, None]
        stepped = (every[:, None] + transitions).logsumexp(2)
        every = (stepped + emissions[:, t]).where(going, every)
        moved = F.pad(spelled[:, :-1] + move, (1, 0), value=IMPOSSIBLE)
        spelled = ((spelled + stay).logaddexp(moved) + letters[:, t]).where(going, spelled)
    return every.logsumexp(1) - spelled.gather(1, lengths[:, None] - 1)[:, 0]


class ASG(nn.Module):
    """The criterion. Each backward takes one step of gradient descent on its transitions."""

    def __init__(self, labels, rate):
        super().__init__()
        self.transitions, self.rate = sg.BackwardState(torch.zeros(labels, labels)), rate

    def forward(self, emissions, target):
        transitions = self.transitions.read().requires_grad_()
        transitions.register_hook(self.descend)
        return asg_loss(emissions, transitions, *target).mean()

    def descend(self, grad):
        self.transitions.update(lambda value: value - self.rate * grad)


def main():
    torch.manual_seed(0)
    targets = (
        torch.randint(4, (16, 1)) + torch.arange(3)
    ) % 4  # each label is followed by the next
    frames, lengths = torch.randint(4, 7, (16,)), torch.randint(2, 4, (16,))
    criterion = ASG(labels=4, rate=0.5)
    for step in range(51):  # there is no optimizer
        loss = criterion(torch.zeros(16, 6, 4), (targets, frames, lengths))
        loss.backward()
        if step % 25 == 0:
            print(f"step {step:2}  loss {loss.item():.2f}")
    successors = criterion.transitions.read().fill_diagonal_(-torch.inf).argmax(0)
    print("learned successors:", successors.tolist())


if __name__ == "__main__":
    main()
