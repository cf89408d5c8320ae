"""Whole jobs in other libraries' trainers, each with five added lines, beside hooks.

The lines stand between `# added` and `# end`. All else is what a user of that trainer has anyway.
"""

import copy
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad.objectives import ChannelWise, CrossEntropy
from sidegrad.targets import Argument, Teacher

pytestmark = [pytest.mark.peers, pytest.mark.filterwarnings("ignore")]
STAGES = "stages.[01]"


@pytest.fixture(autouse=True)
def _offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("YOLO_OFFLINE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"):
        monkeypatch.setenv(name, "1")
    monkeypatch.setenv("YOLO_AUTOINSTALL", "0")
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")  # mmengine pickles its logs
    environment, is_strict = dict(os.environ), torch.are_deterministic_algorithms_enabled()
    yield
    os.environ.clear(), os.environ.update(environment)
    torch.use_deterministic_algorithms(is_strict)


def test_each_job_adds_at_most_five_lines():
    jobs = re.split(r"^def test_", Path(__file__).read_text(), flags=re.MULTILINE)[2:]
    added = [re.findall(r"(?s)# added\n(.*?) *# end", job) for job in jobs]
    assert [0 < "".join(parts).count("\n") <= 5 for parts in added] == [True] * 4


def assert_loads_without_sidegrad(code):
    subprocess.run(
        [sys.executable, "-c", f"import sys; sys.modules['sidegrad'] = None; {code}"], check=True
    )


def assert_same(ours, theirs, **tolerances):
    ours, theirs = (
        [p.detach().float() for each in side for p in each.parameters()] for side in (ours, theirs)
    )
    torch.testing.assert_close(ours, theirs, **({"rtol": 1e-3, "atol": 1e-5} | tolerances))


def hooked(model, net, losses_of):
    """Hooks that keep the outputs, and a forward that adds their losses. Returns the heads."""
    heads, kept = nn.ModuleList(copy.deepcopy(list(net.objectives.values()))), []
    for name in net.objectives:
        model.get_submodule(name).register_forward_hook(Keeping(kept))

    def add(module, args, kwargs, output):
        outputs, kept[:] = kept[:], []
        if module is model and torch.is_grad_enabled():
            return losses_of(heads, outputs, output, *args, **kwargs)
        return None

    model.register_forward_hook(Adding(add), with_kwargs=True)
    return heads


class Adding:
    """A hook that a copy or a pickle of the model does not run."""

    def __init__(self, function=None):
        self.function = function

    def __call__(self, *args):
        return None if self.function is None else self.function(*args)

    def __reduce__(self):
        return Adding, ()


class Keeping(Adding):
    def __init__(self, kept):
        super().__init__(lambda module, args, output: kept.append(output))


def images(count=16):
    generator = torch.Generator().manual_seed(1)
    return torch.randn(count, 3, 8, 8, generator=generator), torch.arange(count) % 4


def small_net():
    torch.manual_seed(0)
    stages = nn.Sequential(*(nn.Sequential(nn.Conv2d(n, 4, 3), nn.Tanh()) for n in (3, 4)))
    return stages, nn.Sequential(nn.Flatten(), nn.Linear(64, 4))


def deep_supervision(model, layers=STAGES, labels="y", pick=None):
    options = {"target": Argument(labels), "reach": "upstream", "local_scale": sg.ModelLoss(pick)}
    return sg.attach(model, {layers: CrossEntropy(4)}, inplace=True, **options)


def sized(net, *args, **kwargs):
    net.initialize(*args, **kwargs)
    return net


def test_ultralytics(tmp_path):
    from PIL import Image
    from ultralytics.models.yolo.detect import DetectionTrainer
    from ultralytics.nn.tasks import DetectionModel, yaml_model_load
    from ultralytics.utils import SETTINGS, USER_CONFIG_DIR

    SETTINGS.update({key: False for key, value in SETTINGS.items() if value is True})
    (USER_CONFIG_DIR / "Arial.ttf").touch()  # or it would be downloaded
    for folder in ("images", "labels"):
        (tmp_path / folder).mkdir()
    for i, pixels in enumerate(torch.randint(256, (8, 64, 64, 3), dtype=torch.uint8)):
        Image.fromarray(pixels.numpy()).save(tmp_path / f"images/{i}.png")
        (tmp_path / f"labels/{i}.txt").write_text(f"{i % 2} 0.5 0.5 0.{i + 2} 0.5\n")
    Path("data.yaml").write_text(f"path: {tmp_path}\ntrain: images\nval: images\nnames: [a, b]\n")
    wider = yaml_model_load("yolov8n.yaml") | {"scales": {"n": [0.33, 0.375, 1024]}}
    teacher, neck = DetectionModel(wider, nc=2, verbose=False), ("model.15", "model.18")
    teacher(torch.rand(4, 3, 64, 64))  # its BatchNorms get statistics
    source = Teacher(teacher.eval(), inputs=lambda batch: batch["img"])
    options = {"target": source, "reach": "upstream", "local_scale": sg.ModelLoss(0)}

    class Distiller(DetectionTrainer):
        def build_optimizer(self, model, *args, **kwargs):
            optimizer = super().build_optimizer(model, *args, **kwargs)
            # added
            self.net = net = sg.attach(model, {neck: ChannelWise()}, inplace=True, **options)
            sg.add_new_parameters(optimizer, net)
            heads, path = net.objectives, self.wdir / "heads.pt"
            heads.load_state_dict(torch.load(path) if self.resume else heads.state_dict())
            self.add_callback("on_model_save", lambda _: torch.save(heads.state_dict(), path))
            # end
            return optimizer

    class ByHooks(DetectionTrainer):
        def build_optimizer(self, model, *args, **kwargs):
            optimizer = super().build_optimizer(model, *args, **kwargs)
            twin = sg.attach(copy.deepcopy(model), {neck: ChannelWise()}, target=Teacher(teacher))
            self.heads = hooked(model, sized(twin, torch.zeros(2, 3, 64, 64)), add_distillation)
            sg.add_new_parameters(optimizer, self.heads)
            return optimizer

    def add_distillation(heads, outputs, output, batch):
        goals = []
        handles = [teacher.get_submodule(n).register_forward_hook(Keeping(goals)) for n in neck]
        with torch.no_grad(), handles[0], handles[1]:
            teacher(batch["img"])
        local = sum(head(*pair) for head, *pair in zip(heads, outputs, goals, strict=True))
        return output[0] + local / len(output[0]), output[1]

    def trained(kind, name, **more):
        settings = {"model": "yolov8n.yaml", "data": "data.yaml", "imgsz": 64, "batch": 4, "nbs": 8}
        settings |= {
            "epochs": 2,
            "optimizer": "SGD",
            "lr0": 1e-3,
            "warmup_epochs": 0,
            "device": "cpu",
        }
        settings |= {
            "amp": False,
            "plots": False,
            "val": False,
            "pretrained": False,
            "save_period": 1,
        }
        trainer = kind(overrides=settings | {"project": str(tmp_path), "name": name} | more)
        trainer.add_callback("on_train_start", lambda t: starts.append(copy.deepcopy(t.optimizer)))
        trainer.train()
        return trainer

    starts = []
    ours, theirs = trained(Distiller, "ours"), trained(ByHooks, "theirs")
    assert ours.accumulate == 2
    assert_same([ours.net, ours.ema.ema], [theirs.model, theirs.heads, theirs.ema.ema], atol=1e-4)
    assert {p.dtype for p in teacher.parameters()} == {torch.float32}
    assert_loads_without_sidegrad(
        f"import torch; torch.load({str(ours.last)!r}, weights_only=False)"
    )
    saved = copy.deepcopy(list(ours.net.objectives.parameters()))
    resumed = trained(Distiller, "ours", resume=str(ours.wdir / "epoch0.pt"))
    held = starts[-1].param_groups[0]["params"][-len(saved) :]
    torch.testing.assert_close(held, saved)
    assert all("momentum_buffer" in starts[-1].state[p] for p in held)
    assert list(resumed.net.losses) == list(neck)


def test_mmengine():
    from mmengine.hooks import EMAHook, Hook
    from mmengine.model import BaseModel
    from mmengine.optim import OptimWrapper
    from mmengine.runner import Runner

    class Classifier(BaseModel):
        def __init__(self):
            super().__init__()
            self.stages, self.last = small_net()

        def forward(self, x, y, mode="loss"):
            return {"loss": F.cross_entropy(self.last(self.stages(x)), y)}

    def run(model, parameters, folder, hooks=(), epochs=2, resume=False):
        batches = [{"x": x, "y": y} for x, y in zip(*(t.chunk(4) for t in images()), strict=True)]
        optimizer = OptimWrapper(torch.optim.SGD(parameters, 0.1, 0.9), accumulative_counts=2)
        average = EMAHook(momentum=0.5)
        Runner(
            model,
            folder,
            torch.utils.data.DataLoader(batches, 1, collate_fn=lambda items: items[0]),
            train_cfg={"by_epoch": True, "max_epochs": epochs},
            optim_wrapper=optimizer,
            custom_hooks=[average, *hooks],
            resume=resume,
            randomness={"seed": 0},
            log_level="ERROR",
        ).train()
        return average.ema_model

    def ours(folder, **options):
        model, hook = Classifier(), Hook()
        # added
        net = deep_supervision(model, pick="loss")
        heads, parameters = net.objectives, net.parameters()
        hook.before_save_checkpoint = lambda _, checkpoint: checkpoint.update(h=heads.state_dict())
        hook.after_load_checkpoint = lambda _, checkpoint: heads.load_state_dict(checkpoint["h"])
        # end
        hook.get_triggered_stages = lambda: ["before_save_checkpoint", "after_load_checkpoint"]
        return net, run(model, parameters, folder, [hook], **options)

    def add_losses(heads, outputs, output, x, y, mode):
        return {"loss": output["loss"] + sum(h(o, y) for h, o in zip(heads, outputs, strict=True))}

    model = Classifier()
    heads = hooked(model, sized(deep_supervision(Classifier()), *images()), add_losses)
    average = run(model, [*model.parameters(), *heads.parameters()], "theirs")
    assert_same(ours("whole"), [model, heads, average])
    ours("parts", epochs=1)
    assert_same(ours("parts", resume=True), [model, heads, average])
    assert_loads_without_sidegrad(
        "import torch; torch.load('whole/epoch_2.pth', weights_only=False)"
    )


def test_the_stock_trainer_of_transformers():
    from transformers import (
        ResNetConfig,
        ResNetForImageClassification,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    layers = "resnet.encoder.stages.[01]"

    def build():
        torch.manual_seed(0)
        sizes = {"embedding_size": 4, "hidden_sizes": [8, 8], "depths": [1, 1]}
        return ResNetForImageClassification(ResNetConfig(num_labels=4, layer_type="basic", **sizes))

    def run(model, parameters, folder, callback=None, resume=None):
        data = [
            {"pixel_values": x.repeat(1, 4, 4), "labels": y} for x, y in zip(*images(), strict=True)
        ]
        settings = {
            "per_device_train_batch_size": 4,
            "gradient_accumulation_steps": 2,
            "max_steps": 4,
        }
        settings |= {
            "seed": 0,
            "save_steps": 2,
            "use_cpu": True,
            "report_to": [],
            "disable_tqdm": True,
        }
        averaging, average = TrainerCallback(), torch.optim.swa_utils.AveragedModel(model)
        averaging.on_step_end = lambda *_, **__: average.update_parameters(model)
        Trainer(
            model,
            TrainingArguments(folder, **settings),
            train_dataset=data,
            optimizers=(torch.optim.SGD(parameters, 0.1, 0.9), None),
            callbacks=[averaging, callback or TrainerCallback()],
        ).train(resume)
        return average

    def ours(resume=None):
        model, saving = build(), TrainerCallback()
        # added
        net = deep_supervision(model, layers, "labels", pick="loss")
        heads, file = net.objectives, "ours/checkpoint-{}/heads.pt".format
        heads.load_state_dict(torch.load(f"{resume}/heads.pt") if resume else heads.state_dict())
        saving.on_save = lambda _, s, *a, **k: torch.save(heads.state_dict(), file(s.global_step))
        # end
        return net, run(model, net.parameters(), "ours", saving, resume)

    def add_losses(heads, outputs, output, pixel_values, labels, **_):
        output.loss = output.loss + sum(h(o, labels) for h, o in zip(heads, outputs, strict=True))

    model, (x, y) = build(), images()
    twin = sized(deep_supervision(build(), layers, "labels"), x.repeat(1, 1, 4, 4), labels=y)
    heads = hooked(model, twin, add_losses)
    clearing = TrainerCallback()  # the Trainer clears only the model's gradients
    clearing.on_step_end = lambda *_, **__: heads.zero_grad()
    average = run(model, [*model.parameters(), *heads.parameters()], "theirs", clearing)
    assert_same(ours(), [model, heads, average])
    assert_same(ours("ours/checkpoint-2")[:1], [model, heads])
    load = "AutoModelForImageClassification.from_pretrained('ours/checkpoint-4')"
    assert_loads_without_sidegrad(f"import transformers; transformers.{load}")


def test_lightning_with_a_scaler():
    import lightning
    from lightning.pytorch.callbacks import Callback, ModelCheckpoint, WeightAveraging
    from lightning.pytorch.plugins import MixedPrecision

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.stages, self.last = small_net()

        def forward(self, x, y):
            return F.cross_entropy(self.last(self.stages(x)), y)

        def training_step(self, batch):
            return self(*batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, 0.9)

    def run(model, callback, folder, resume=None):
        precision = MixedPrecision(
            "16-mixed", "cpu", torch.amp.GradScaler("cpu", 2.0**24, backoff_factor=2.0**-14)
        )
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=2,
            accumulate_grad_batches=2,
            plugins=[precision],
            callbacks=[
                callback,
                WeightAveraging(),
                ModelCheckpoint(folder, "{epoch}", save_top_k=-1),
            ],
            logger=False,
            enable_progress_bar=False,
        )
        batches = list(zip(*(t.chunk(4) for t in images()), strict=True))
        trainer.fit(model, torch.utils.data.DataLoader(batches, None), ckpt_path=resume)
        assert precision.scaler.get_scale() == 1024  # it has skipped one step

    def ours(**options):
        model, callback = Classifier(), Callback()
        # added
        net = deep_supervision(model)
        callback.on_fit_start = lambda trainer, _: sg.add_new_parameters(trainer.optimizers[0], net)
        callback.state_dict = net.objectives.state_dict
        callback.load_state_dict = net.objectives.load_state_dict
        # end
        run(model, callback, "ours", **options)
        return net

    def add_losses(heads, outputs, output, x, y):
        return output + sum(h(o, y) for h, o in zip(heads, outputs, strict=True))

    model, callback = Classifier(), Callback()
    heads = hooked(model, sized(deep_supervision(Classifier()), *images()), add_losses)
    callback.on_fit_start = lambda trainer, _: sg.add_new_parameters(trainer.optimizers[0], heads)
    run(model, callback, "theirs")
    assert_same([ours()], [model, heads], atol=1e-3)
    assert_loads_without_sidegrad(
        "import torch; torch.load('ours/epoch=1.ckpt', weights_only=False)"
    )
    assert_same([ours(resume="ours/epoch=0.ckpt")], [model, heads], atol=1e-3)
