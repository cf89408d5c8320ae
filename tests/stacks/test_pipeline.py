"""Blocks on several ranks end with the weights of one process that steps at each cut."""

import time
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import sidegrad as sg
from sidegrad.distributed import Pipeline
from tests.stacks import ranks
from tests.steps import Wired, half_square

ADAM = partial(torch.optim.Adam, lr=0.02)


def build(reach=None, seed=0, **options):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3)) for _ in range(5)]
    first = nn.Sequential(blocks[0], nn.ReLU(inplace=True), blocks[1], nn.ReLU(inplace=True))
    model = nn.Sequential(first, *blocks[2:], nn.Linear(3, 2)).double()
    options = {"target": "labels", "feedback": {"3.0": sg.feedback.Random(seed=0)}} | options
    reach = reach or sg.Isolated(optimizer=ADAM)
    return sg.attach(model, {tuple(blocks): sg.objectives.CrossEntropy(2)}, reach=reach, **options)


def batches(seed=0):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(23, 3, generator=generator).double()
    return [(part, {"labels": (part[:, 0] > 0).long(), "note": "text"}) for part in x.split(5)]


def task_loss(output, target):
    return F.cross_entropy(output, target["labels"])


def on_first(data):
    return data if dist.get_rank() == 0 else None


def training_evaluating_and_resuming():
    whole = build()
    whole.initialize(batches()[0][0], local_target=batches()[0][1])
    optimizer = ADAM(whole.block_parameters()[None])
    for x, target in [*batches(0), *batches(1)]:
        optimizer.zero_grad()
        task_loss(whole(x, local_target=target), target).backward()
        optimizer.step()

    first, steps = Pipeline(build(), task_loss), []
    first.train(on_first(batches(0)), after_step=lambda: steps.append(len(first.net.losses)))
    assert steps == [len(first.net.objectives)] * 5
    torch.save(first.state_dict(), path := ranks.folder() / f"{dist.get_rank()}.pt")
    resumed = Pipeline(build(seed=1), task_loss)
    resumed.initialize(on_first(batches()[0]))
    resumed.load_state_dict(torch.load(path))
    resumed.train(on_first(iter(batches(1))))

    parts, merged = [None] * dist.get_world_size(), build(seed=2)
    dist.all_gather_object(parts, resumed.state_dict()["net"])
    assert sum(len(part) - 1 for part in parts) == len(whole.state_dict()) - 1
    merged.load_state_dict({key: value for part in parts for key, value in part.items()})
    torch.testing.assert_close(merged.state_dict(), whole.state_dict())
    right = [task_loss(whole.model.eval()(x), target).detach() for x, target in batches(2)]
    torch.testing.assert_close(resumed.evaluate(on_first(batches(2)), task_loss), right)


def the_first_rank_runs_only_so_far_ahead():
    pipeline, times = Pipeline(build(), task_loss, depth=1), []

    def note():
        time.sleep(0.02 * pipeline.is_last)
        times.append(time.monotonic())

    pipeline.train(on_first(batches() * 4), note)
    everyone = [None] * dist.get_world_size()
    dist.all_gather_object(everyone, times)
    lead = 4 * (len(everyone) - 1)
    assert all(
        ours > theirs for ours, theirs in zip(everyone[0][lead:], everyone[-1], strict=False)
    )


def a_failure_stops_every_rank(failing, step):
    pipeline, steps = Pipeline(build(), task_loss), iter(range(20))
    fails = dist.get_rank() == failing % dist.get_world_size()

    def fail():
        if fails and next(steps) == step:
            raise KeyError

    with (
        pytest.raises(KeyError)
        if fails
        else pytest.raises(RuntimeError, match="has lost the other")
    ):
        pipeline.train(on_first(batches() * 4), fail)
    dist.barrier()  # the failed rank's process lives on, and the default group still works


def what_would_hang_or_never_train_is_refused():
    with pytest.raises(ValueError, match="follows the last cut, so with no task_loss"):
        Pipeline(build())
    net = build()
    next(iter(net.objectives.values())).gather = True
    with pytest.raises(ValueError, match="only one rank has that layer"):
        Pipeline(net, task_loss)


def every_type_travels():
    x, y = next(iter(batches()))[0], torch.arange(3)
    target = {"small": y.short(), "flags": y > 0, "one": y[0]}
    found = Pipeline(build(), task_loss).evaluate([(x, target)], lambda _, target: target)
    torch.testing.assert_close(found, [target], check_device=False)


def refusals():
    tied, hidden = build(), Wired(lambda self, x: self.f(x), f=nn.Linear(1, 1))
    tied.model[3][0].weight = tied.model[0][0][0].weight
    for net, options, message in (
        (build("isolated"), {}, 'layer "0.0" needs its own optimizer'),
        (build(sg.Isolated(2, optimizer=ADAM)), {}, "a window of 1"),
        (build(target=sg.targets.Argument(0)), {}, "sees only local_target"),
        (build(), {"blocks": [5, 0]}, "at least one of the 5 isolated blocks"),
        (tied, {}, 'layer "3" shares a tensor with another rank'),
        (sg.attach(hidden, {"f": half_square}, reach="isolated"), {}, "parents are nn.Sequentials"),
    ):
        keys = list(net.state_dict())
        with pytest.raises(ValueError, match=message):
            Pipeline(net, **options)
        assert list(net.state_dict()) == keys
    with pytest.raises(RuntimeError, match=r'layer "0\.0" has its own optimizer'):
        DistributedDataParallel(build())


@pytest.mark.skipif(not dist.is_available(), reason="needs torch.distributed")
@pytest.mark.parametrize("count", [2, 4])
def test_on_ranks(count, device, subtests):
    jobs = [training_evaluating_and_resuming, the_first_rank_runs_only_so_far_ahead, refusals]
    jobs += [what_would_hang_or_never_train_is_refused, every_type_travels]
    jobs += [partial(a_failure_stops_every_rank, *at) for at in ((0, 3), (1, 0), (-1, 19))]
    for name, error in ranks.outcomes({repr(job): job for job in jobs}, device, count).items():
        with subtests.test(name):
            ranks.reraise(error)
