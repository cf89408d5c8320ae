import copy
import itertools
import runpy
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import sidegrad as sg
from tests.steps import Wired, half_square, loss_of, one, toy, toy_grads

pytestmark = pytest.mark.usefixtures("float64")

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/asg.py"))


class Multiply(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, state):
        ctx.state, value = state, state.read()
        ctx.save_for_backward(value)
        return x * value

    @staticmethod
    def backward(ctx, grad):
        ctx.state.update(lambda value: value + 1)
        return grad * ctx.saved_tensors[0], None


class Gain(nn.Module):
    """Multiplies by 2, and by one more after each backward."""

    def __init__(self):
        super().__init__()
        self.state = sg.BackwardState(torch.tensor(2.0))

    def forward(self, x, target=None):
        return Multiply.apply(x, self.state)


WRAPS = {
    "plain": lambda f: f,
    "checkpoint": lambda f: lambda x: checkpoint(f, x, use_reentrant=False),
    "nested": lambda f: WRAPS["checkpoint"](lambda x: WRAPS["checkpoint"](f)(x * x) / x),
    "compiled": lambda f: torch.compile(f, backend="aot_eager"),
}


@pytest.mark.parametrize("wrap", WRAPS)
def test_the_next_forward_reads_the_update_and_a_pending_backward_does_not(wrap):
    gain, x = Gain(), one().requires_grad_()
    run = WRAPS[wrap](gain)
    first, pending = run(x), run(x)
    first.backward()
    assert (gain.state.value, run(x)) == (3, 3)
    pending.backward()
    assert (gain.state.value, x.grad) == (4, 4)


def test_every_use_in_one_backward_counts():
    gain, x = Gain(), one().requires_grad_()
    gain(gain(x)).backward()
    assert (gain.state.value, x.grad) == (4, 4)


def test_a_backward_that_fails_changes_nothing():
    gain, x = Gain(), one().requires_grad_()
    x.register_hook(lambda _: {}[0])
    with pytest.raises(KeyError):
        gain(x).backward()
    assert gain.state.value == 2


def test_it_belongs_to_its_module():
    gain, other = Gain(), Gain()
    gain(one().requires_grad_()).backward()
    other.load_state_dict(gain.state_dict())
    twin = copy.deepcopy(other).float()
    twin(one().float().requires_grad_()).backward()
    assert (other.state.read(), twin.state.read()) == (3, 4)
    assert twin.state.read().dtype == torch.float32
    assert twin.to("meta").state.read().is_meta


@pytest.mark.parametrize("reach", ["layer", "upstream", "isolated"])
@pytest.mark.parametrize("where", ["objective", "block"])
def test_with_local_objectives_it_updates_once_in_the_backward(reach, where, way):
    gain, model = Gain(), toy()
    if where == "block":
        model[1] = nn.Sequential(model[1], gain)
    net = sg.attach(model, {"1": half_square if where == "block" else gain}, reach=reach)
    loss = loss_of(net, way, one())
    assert gain.state.value == (3 if reach == "isolated" else 2)  # its backward runs in forward
    loss.backward()
    assert gain.state.value == 3
    g, h = (2, 24) if where == "block" else (1, 2)
    assert toy_grads(model)[1] == 2 * (h if reach == "isolated" else g + h)


def test_inside_a_reversible_stack():
    gain, x = Gain(), torch.ones(1, 2, requires_grad=True)
    stack = sg.Reversible(sg.Coupling(gain, nn.Tanh()), sg.Coupling(nn.Tanh(), nn.Tanh()))
    plain = nn.Sequential(*copy.deepcopy(list(stack)))
    expected = torch.autograd.grad(plain(x).sum(), x)
    for loss in [stack(x).sum(), stack(x).sum()]:
        torch.testing.assert_close(torch.autograd.grad(loss, x), expected)
    assert gain.state.value == 4


def test_errors():
    state, x = sg.BackwardState(torch.zeros(2)), one().requires_grad_()
    with pytest.raises(TypeError, match="as a tensor"):
        sg.BackwardState(0)
    with pytest.raises(RuntimeError, match="only inside a backward"):
        state.update(torch.sin)
    with pytest.raises(TypeError, match="lambda value"):
        state.update(x)
    with pytest.raises(RuntimeError, match="use_reentrant=False"):
        checkpoint(Gain(), x, use_reentrant=True).backward()
    x.register_hook(lambda _: state.update(torch.sum))
    with pytest.raises(ValueError, match=r"shape \(2,\).*unchanged"):
        x.backward()


def by_enumeration(emissions, transitions, target):
    every, spelled = [], []
    for path in itertools.product(range(len(transitions)), repeat=len(emissions)):
        score = sum(emissions[t, label] for t, label in enumerate(path))
        every.append(score + sum(transitions[new, old] for old, new in itertools.pairwise(path)))
        if [label for label, _ in itertools.groupby(path)] == target:
            spelled.append(every[-1])
    return torch.stack(every).logsumexp(0) - torch.stack(spelled).logsumexp(0)


@st.composite
def utterances(draw):
    frames = draw(st.integers(1, 4))
    path = draw(st.lists(st.integers(0, 2), min_size=frames, max_size=frames))
    return frames, [label for label, _ in itertools.groupby(path)]


@given(batch=st.lists(utterances(), min_size=1, max_size=3), wrap=st.booleans())
def test_asg_against_all_paths(batch, wrap):
    frames, spellings = zip(*batch, strict=True)
    targets = torch.tensor([target + [-100] * (4 - len(target)) for target in spellings])
    target = (targets, torch.tensor(frames), torch.tensor(list(map(len, spellings))))
    emissions, transitions = torch.randn(len(batch), 4, 3), torch.randn(3, 3, requires_grad=True)
    for row, count in zip(emissions, frames, strict=True):
        row[count:] = torch.nan
    criterion = EXAMPLE["ASG"](3, rate=0.25)
    criterion.transitions.value.copy_(transitions.detach())

    run = WRAPS["checkpoint" if wrap else "plain"](lambda e: criterion(e, target))
    loss = run(emissions.requires_grad_())
    loss.backward()
    right = sum(
        by_enumeration(e[:n], transitions, s) for e, (n, s) in zip(emissions, batch, strict=True)
    )
    right = right / len(batch) + 0 * transitions.sum()
    grads = torch.autograd.grad(right, [emissions, transitions])
    found = (loss, emissions.grad, criterion.transitions.read())
    torch.testing.assert_close(found, (right, grads[0], transitions - 0.25 * grads[1]))


@pytest.mark.parametrize("reach", ["layer", "isolated"])
def test_asg_as_a_local_objective(reach, way):
    layer, x = nn.Linear(2, 3), torch.randn(1, 4, 2)
    target = (torch.tensor([[2, 0]]), torch.tensor([4]), torch.tensor([2]))
    twin, alone = copy.deepcopy(layer), EXAMPLE["ASG"](3, 0.5)
    net = sg.attach(
        Wired(lambda self, x: self.f(x) * 0, f=layer), {"f": copy.deepcopy(alone)}, reach=reach
    )
    for _ in range(2):
        loss_of(net, way, x, local_target=target).backward()
        alone(twin(x), target).backward()
    torch.testing.assert_close(net.objectives["f"].state_dict(), alone.state_dict())
    torch.testing.assert_close(layer.weight.grad, twin.weight.grad)


def test_the_asg_example(capsys):
    EXAMPLE["main"]()
    assert "learned successors: [1, 2, 3, 0]" in capsys.readouterr().out
    for letters, frames, message in (([1, 1], 3, "no blank"), ([0, 1], 1, "lengths <= frames")):
        target = (torch.tensor([letters]), torch.tensor([frames]), torch.tensor([2]))
        with pytest.raises(ValueError, match=message):
            EXAMPLE["ASG"](2, 0.1)(torch.zeros(1, 3, 2), target)
