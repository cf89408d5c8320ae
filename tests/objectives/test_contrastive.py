import copy

import pytest
import torch
import torch.nn.functional as F
from pytorch_metric_learning.losses import SupConLoss
from torch import nn

import sidegrad as sg
from sidegrad.objectives import FeatureMapContrast, SupCon
from tests import oracles
from tests.steps import assert_matches_oracle, conv_block, loss_of

pytestmark = pytest.mark.usefixtures("float64")

LABELS = [0, 1, 0, 1]


@pytest.mark.parametrize(
    ("shape", "channel_dim", "pool"),
    [
        ((4, 5), None, lambda x: x),
        ((4, 5, 6), 1, lambda x: F.avg_pool1d(x, 2)),
        ((4, 6, 5), -1, lambda x: F.avg_pool1d(x.mT, 2)),
        ((4, 5, 6, 9), None, lambda x: F.avg_pool2d(x, (2, 3))),
        ((4, 6, 6, 5), 3, lambda x: F.avg_pool2d(x.permute(0, 3, 1, 2), 2)),
        ((4, 5, 6, 6, 3), None, lambda x: F.avg_pool3d(x, (2, 2, 1))),
    ],
)
def test_default_head_pools_and_projects(shape, channel_dim, pool):
    objective, output = SupCon(0.2, channel_dim=channel_dim), torch.randn(shape)
    loss = objective(output, LABELS)
    embeddings = F.linear(pool(output).flatten(1), *objective.parameters())
    assert embeddings.shape == (4, 128)
    torch.testing.assert_close(loss, oracles.contrast(embeddings, LABELS, 0.2))


def test_without_a_head_it_equals_metric_learning():
    objective, output, labels = SupCon(head=nn.Flatten()), torch.randn(6, 2, 3), [0, 0, 0, 1, 1, 2]
    assert not list(objective.parameters())
    expected = SupConLoss(0.1)(output.flatten(1), torch.tensor(labels))
    torch.testing.assert_close(objective(output, labels), expected)


@pytest.mark.parametrize("positives", ["sample", "class"])
@pytest.mark.parametrize("channel_dim", [1, -1])
def test_feature_map_options(positives, channel_dim):
    maps = torch.randn(4, 2, 5)
    objective = FeatureMapContrast(
        0.3,
        positives=positives,
        reduction="sum",
        positives_inside_log=True,
        positives_in_denominator=False,
        channel_dim=channel_dim,
    )
    labels = [0, 0, 1, 1, 2, 2, 3, 3] if positives == "sample" else [0, 1, 2, 3] * 2
    form = {"inside": True, "in_denominator": False, "mean": False}
    expected = oracles.contrast(maps.flatten(0, 1), labels, 0.3, **form)
    torch.testing.assert_close(objective(maps.movedim(1, channel_dim), LABELS), expected)


@pytest.mark.parametrize("shape", [(4, 3), (4, 3, 1, 1)])
def test_maps_of_one_position_are_refused(shape):
    with pytest.raises(ValueError, match="zero gradient"):
        FeatureMapContrast()(torch.randn(shape))


def lazy_head():
    return SupCon(head=nn.Sequential(nn.Flatten(), nn.LazyLinear(4), nn.LazyBatchNorm1d()))


@pytest.mark.parametrize("make", [SupCon, lazy_head, FeatureMapContrast])
def test_gradients_at_the_first_step(make, way, reach):
    model = nn.Sequential(conv_block(), conv_block(), nn.Conv2d(3, 2, 3))
    objectives = dict.fromkeys(["0.0", "1", "2"], make())
    x = torch.randn(4, 3, 6, 6)
    assert_matches_oracle(model, objectives, x, way, target=LABELS, reach=reach)


@pytest.mark.parametrize("make", [SupCon, lazy_head])
def test_an_optimizer_built_before_sizing_trains_the_head(make, way):
    net = sg.attach(nn.Linear(3, 3), make())
    optimizer = torch.optim.AdamW(net.parameters(), weight_decay=0)
    for _ in range(2):
        optimizer.zero_grad()
        loss_of(net, way, torch.randn(4, 3), local_target=LABELS).backward()
        head = next(net.objectives.parameters())
        before = head.detach().clone()
        optimizer.step()
        assert (head != before).all()
    counts = [b.item() for name, b in net.named_buffers() if "num_batches" in name]
    assert counts in ([], [2])


def test_a_head_sized_in_validation_still_trains():
    net, x = sg.attach(nn.Linear(3, 3), SupCon()), torch.randn(4, 3)
    with torch.inference_mode():
        net(x, local_target=torch.tensor(LABELS), return_local_loss=True)
    net(x, local_target=LABELS).sum().backward()
    assert net.objectives[""].head.weight.grad.any()


def test_heads_and_samples_follow_the_seed_and_leave_the_global_generator():
    output = torch.randn(8, 3)

    def losses(seed):
        torch.manual_seed(seed)
        objective = SupCon(sampled_anchors=2)
        return [objective(output, LABELS * 2).item() for _ in range(3)], torch.rand(1).item()

    torch.manual_seed(1)
    untouched = torch.rand(1).item()
    assert losses(1) == (losses(1)[0], untouched)
    assert len({*losses(1)[0], *losses(2)[0]}) == 6


def test_sampling_resumes_from_a_state_or_a_copy():
    objective, loaded = (FeatureMapContrast(sampled_anchors=3) for _ in range(2))
    maps = torch.randn(6, 4, 2, 2)
    first = objective(maps)
    loaded.load_state_dict(objective.state_dict())
    assert copy.deepcopy(objective)(maps) == loaded(maps) == objective(maps) != first


@pytest.mark.parametrize(
    ("objective", "shape", "target", "message"),
    [
        (SupCon, (4, 3), None, "found None.*local_target"),
        (SupCon, (4, 3), [0, 1], r"Expected 4 .* found shape \(2,\)"),
        (lazy_head, (4, 3), None, "found None"),
        (lambda: FeatureMapContrast(positives="class"), (4, 2, 2, 3), None, "found None"),
        (SupCon, (3,), LABELS, "batch axis"),
        (lambda: SupCon(channel_dim=0), (4, 2, 3), LABELS, "after the batch axis"),
        (lambda: SupCon(channel_dim=-3), (4, 2, 3), LABELS, "after the batch axis"),
        (SupCon, (4, 1, 1, 1, 1, 3), LABELS, "head of your own"),
        (lambda: FeatureMapContrast(max_anchors=7), (4, 2, 2, 3), None, "sampled_anchors"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*seems to put the channels")
def test_bad_input_is_refused_in_forward(objective, shape, target, message):
    net = sg.attach(nn.Sequential(nn.Linear(3, 3)), {"0": objective()})
    with pytest.raises(ValueError, match=f'(?s){message}.*layer "0"'):
        net(torch.randn(shape), local_target=target)


def test_a_sized_head_refuses_another_width():
    objective = SupCon()
    objective(torch.randn(4, 3), LABELS)
    with pytest.raises(ValueError, match="sized for 3 pooled features, found 5"):
        objective(torch.randn(4, 5), LABELS)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: SupCon(-1), "temperature"),
        (lambda: FeatureMapContrast(float("inf")), "temperature"),
        (lambda: FeatureMapContrast(positives="channel"), '"sample" or "class"'),
        (lambda: FeatureMapContrast(reduction="none"), '"mean" or "sum"'),
        (lambda: SupCon(head=nn.Flatten), r"nn\.Flatten\(\)"),
        (lambda: SupCon(head=nn.Flatten(), channel_dim=1), "only to the default head"),
    ],
)
def test_bad_options(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
