"""Segmenters and detectors as their libraries build them. Each equals hooks and a summed loss."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Layer, Teacher
from tests import oracles
from tests.steps import Wired, with_gradient

pytestmark = [pytest.mark.peers, pytest.mark.usefixtures("float64")]


def hooked(net):
    """Copies of the model and of the heads, and a list of outputs for each selected layer."""
    model, objectives = copy.deepcopy((net.model, nn.ModuleList(net.objectives.values())))
    outputs = {name: [] for name in net.objectives}
    for name, found in outputs.items():
        model.get_submodule(name).register_forward_hook(
            lambda *io, found=found: found.append(_copy(io[2]))
        )
    return model, objectives, outputs


def _copy(output):
    return output.clone() if isinstance(output, torch.Tensor) else output


def assert_same_gradients(net, *plain):
    found, right = ([p.grad for p in each.parameters()] for each in (net, nn.ModuleList(plain)))
    torch.testing.assert_close(found, right)


def pointwise(head, maps):
    return F.linear(maps.movedim(1, -1), head.weight, head.bias).movedim(-1, 1)


@pytest.mark.parametrize("size", [(7,), (4, 5), (3, 4, 2)], ids=len)
@pytest.mark.parametrize("logits", [1, 3])
def test_dice_is_monai_s(size, logits):
    from monai.losses import DiceLoss

    maps, labels = (
        torch.randn(2, logits, *size),
        torch.randint(max(logits, 2), (2, 1, *size)).double(),
    )
    options = {"sigmoid": True} if logits == 1 else {"softmax": True, "to_onehot_y": True}
    theirs = DiceLoss(smooth_nr=0, smooth_dr=0, **options)
    both, alone = (o.DenseCrossEntropy(head=nn.Identity(), dice=d, channel_dim=1) for d in (1, 0))
    found = with_gradient(lambda maps: both(maps, labels) - alone(maps, labels), maps)
    torch.testing.assert_close(found, with_gradient(lambda maps: theirs(maps, labels), maps))


@pytest.mark.parametrize("rank", [2, 3])
def test_dynunet_on_meta_tensors(rank, way):
    from monai.data import MetaTensor
    from monai.losses import DiceCELoss
    from monai.networks.nets import DynUNet

    model = DynUNet(rank, 1, 3, [3] * 4, [1, 2, 2, 2], [2] * 3, [4, 4, 8, 8])
    x = MetaTensor(torch.randn(2, 1, *[16] * rank))
    labels = MetaTensor(torch.randint(3, x.shape).double())
    task = DiceCELoss(to_onehot_y=True, softmax=True, smooth_nr=0, smooth_dr=0)
    net = sg.attach(
        model, {"upsamples.[01]": o.DenseCrossEntropy(3, dice=1)}, weight=0.5, reach="upstream"
    )
    net.initialize(x, local_target=labels)
    plain, heads, outputs = hooked(net)
    if way == "injected":
        task(net(x, local_target=labels), labels).backward()
    else:
        logits, local_loss = net(x, local_target=labels, return_local_loss=True)
        (task(logits, labels) + local_loss).backward()

    loss = task(plain(x), labels)
    for (maps,), objective in zip(outputs.values(), heads, strict=True):
        logits = F.interpolate(
            pointwise(objective.head, maps), 16, mode=("bi", "tri")[rank - 2] + "linear"
        )
        loss = loss + 0.5 * task(logits, labels)
    loss.backward()
    assert_same_gradients(net, plain, heads)


@pytest.mark.parametrize(
    "reach", ["layer", "isolated", sg.Isolated(2), sg.Isolated(skips="detach")]
)
@pytest.mark.parametrize("weight", [0.5, "share"])
def test_meta_tensors_change_no_gradient(reach, weight, way):
    from monai.data import MetaTensor

    def block():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.Tanh())

    model, x, labels, found = (
        nn.Sequential(block(), block()),
        torch.randn(4, 2, 4, 4),
        torch.randint(2, (4, 4, 4)),
        [],
    )
    objectives = {"0.0": o.PixelContrast(), "0": o.NTXent(), "1": o.DenseCrossEntropy(2)}
    weights = {"0.0": sg.Share(0.5) if weight == "share" and reach == "layer" else 0.5}
    for wrap in (torch.clone, MetaTensor):
        net = sg.attach(*copy.deepcopy((model, objectives)), reach={"?": reach}, weight=weights)
        for _ in range(2):
            output = net(wrap(x), local_target=wrap(labels), return_local_loss=way == "returned")
            (output.sum() if way == "injected" else output[0].sum() + output[1]).backward()
        found.append([p.grad for p in net.parameters()])
    torch.testing.assert_close(*found)


def test_deeplab_with_pixel_contrast_and_void_pixels():
    from torchvision.models.segmentation import deeplabv3_mobilenet_v3_large

    model = deeplabv3_mobilenet_v3_large(weights_backbone=None, num_classes=3)
    x, labels = torch.randn(2, 3, 64, 96), torch.randint(4, (2, 64, 96))
    labels[labels == 3] = 255
    net = sg.attach(
        model, {"classifier.3": o.PixelContrast(ignore_index=255)}, weight=0.1, reach="upstream"
    )
    net.initialize(x, local_target=labels)
    plain, heads, outputs = hooked(net)
    torch.manual_seed(1)
    F.cross_entropy(net(x, local_target=labels)["out"], labels, ignore_index=255).backward()

    torch.manual_seed(1)
    loss, small = F.cross_entropy(plain(x)["out"], labels, ignore_index=255), labels[:, ::16, ::16]
    rows = pointwise(heads[0].head, outputs["classifier.3"][0]).movedim(1, -1)
    (loss + 0.1 * oracles.contrast(rows[small != 255], small[small != 255], 0.1)).backward()
    assert_same_gradients(net, plain, heads)


def detector(kind, width):
    from torchvision.models import detection, resnet18
    from torchvision.models.detection.anchor_utils import AnchorGenerator
    from torchvision.models.detection.backbone_utils import BackboneWithFPN
    from torchvision.ops import FrozenBatchNorm2d

    body = resnet18(norm_layer=FrozenBatchNorm2d)
    backbone = BackboneWithFPN(body, {"layer1": "0", "layer2": "1"}, [64, 128], width)
    anchors = AnchorGenerator(((16,), (32,), (64,)), ((1.0,),) * 3)
    options = {"min_size": (40, 56, 72), "max_size": 100, "num_classes": 3}
    if kind == "RetinaNet":
        return detection.RetinaNet(backbone, anchor_generator=anchors, **options)
    return detection.FasterRCNN(
        backbone, rpn_anchor_generator=anchors, box_batch_size_per_image=8, **options
    )


def boxes_mask(output):
    """From what a detector's `transform` returns: true within the resized boxes."""
    images, targets = output
    mask = torch.zeros_like(images.tensors[:, 0], dtype=torch.bool)
    for own, target in zip(mask, targets, strict=True):
        for left, top, right, bottom in target["boxes"].round().long().tolist():
            own[top:bottom, left:right] = True
    return mask


def scene():
    boxes = [[[4.0, 6, 30, 28]], [[10.0, 2, 40, 30], [0, 20, 12, 36]]]
    targets = [{"boxes": torch.tensor(b), "labels": torch.ones(len(b)).long()} for b in boxes]
    return [torch.rand(3, 40, 48), torch.rand(3, 44, 44)], targets


IMAGES = Layer("transform", pick=lambda output: output[0].tensors)


@pytest.mark.parametrize("kind", ["RetinaNet", "FasterRCNN"])
def test_a_teacher_s_pyramid_under_a_mask_of_the_boxes(kind):
    teacher, levels, batch, sizes = detector(kind, 12), ("0", "1", "pool"), scene(), set()
    net = sg.attach(
        detector(kind, 8),
        {"backbone.fpn": o.Hint()},
        pick=levels,
        target=Teacher(teacher.backbone, "fpn", inputs=IMAGES),
        mask=Layer("transform", pick=boxes_mask),
        reach="upstream",
    )
    net.initialize(*batch)
    plain, heads, outputs = hooked(net)
    plain.transform.register_forward_hook(lambda *io: outputs.update(transform=io[2]))
    for seed in range(3):
        torch.manual_seed(seed)
        sum(net(*batch).values()).backward()
        torch.manual_seed(seed)
        loss = sum(plain(*batch).values())
        goals, mask = (
            teacher.backbone(outputs["transform"][0].tensors),
            boxes_mask(outputs["transform"]),
        )
        for level, objective in zip(levels, heads[0], strict=True):
            errors = (
                pointwise(objective.head, outputs["backbone.fpn"][-1][level])
                - goals[level].detach()
            )
            valid = F.interpolate(mask[:, None].double(), errors.shape[2:])[:, 0] > 0
            loss = loss + errors.movedim(1, -1)[valid].square().mean()
        loss.backward()
        sizes.add(outputs["transform"][0].image_sizes[0])
    assert len(sizes) > 1
    assert_same_gradients(net, plain, heads)


def test_a_detector_that_a_copy_of_itself_teaches():
    teacher = copy.deepcopy(model := detector("RetinaNet", 8))
    objectives = {"backbone.fpn": o.Hint(head=nn.Identity())}
    with pytest.raises(ValueError, match=r'layer "backbone.fpn".*inputs=Layer\("transform"'):
        sg.attach(model, objectives, pick=("0", "1"), target=Teacher(teacher))
    shared = "head.classification_head.conv"  # it runs once for each level
    rest = nn.Sequential(teacher.backbone, on_levels(teacher.head))
    targets = {"backbone.fpn": Teacher(teacher.backbone, "fpn", inputs=IMAGES)}
    targets[shared] = Teacher(rest, f"1.{shared}", inputs=IMAGES)
    objectives[shared] = o.Hint(head=nn.Identity())
    net = sg.attach(model, objectives, pick={"backbone.fpn": ("0", "1")}, target=targets)
    for _ in range(3):
        net(*scene(), return_local_loss=True)
        assert net.losses == dict.fromkeys(objectives, 0)


def on_levels(head):
    return Wired(lambda self, levels: self.head(list(levels.values())), head=head)


@pytest.mark.peers
def test_a_twin_detector_is_refused_as_the_teacher_of_a_roi_head():
    from torchvision.models.detection import fasterrcnn_mobilenet_v3_large_fpn

    model = fasterrcnn_mobilenet_v3_large_fpn(weights_backbone=None, min_size=64, max_size=64)
    teacher, objectives = copy.deepcopy(model).eval(), {"roi_heads.box_head": sg.objectives.Hint()}
    with pytest.raises(ValueError, match=r"proposes its own boxes.*box_roi_pool"):
        sg.attach(model, objectives, target=sg.targets.Teacher(teacher))
    boxes = sg.targets.Layer("roi_heads.box_roi_pool")
    target = sg.targets.Teacher(teacher.roi_heads.box_head, "", inputs=boxes)
    truth = {"boxes": torch.tensor([[8.0, 8, 50, 60]]), "labels": torch.tensor([1])}
    net = sg.attach(model, objectives, target=target)
    assert net([torch.rand(3, 64, 64)], [truth], return_local_loss=True)[1] < 1e-10
