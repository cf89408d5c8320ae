"""One step of the Trainer is one step of plain autograd on the whole batch."""

import copy
import os
import shutil
import sys
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import MethodType

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import sidegrad as sg
from sidegrad import objectives as o
from sidegrad.targets import Argument
from tests.project import run
from tests.stacks import ranks
from tests.stacks.language import rows, tiny_gpt2
from tests.stacks.routes import assert_close
from tests.steps import half_square, one, toy

transformers = pytest.importorskip("transformers")
integration = pytest.importorskip("sidegrad.integrations.transformers")


def build(lora=False):
    """An exit through tied weights, and a sum of a mean over samples and one over tokens."""
    inner = model = tiny_gpt2()
    if lora:
        peft = pytest.importorskip("peft")
        config = peft.LoraConfig("CAUSAL_LM", r=2, fan_in_fan_out=True, init_lora_weights=False)
        model = peft.get_peft_model(inner, config)
    head, layers = nn.Sequential(inner.transformer.ln_f, inner.lm_head), inner.transformer.h
    both = o.WeightedSum((1, o.CrossEntropy(2, channel_dim=-1), 0), (2, o.DenseCrossEntropy(16), 1))
    objectives = {layers[0]: o.DenseCrossEntropy(head=head, shift=1), layers[1]: both}
    target = {layers[0]: Argument("labels"), layers[1]: (None, Argument("labels"))}
    options = {"mask": Argument("attention_mask"), "reach": "upstream", "weight": 0.5}
    return sg.attach(model, objectives, target=target, **options)


def by_hand(net):
    """The gradients and the losses on all rows, with hooks, in float64."""
    net, seen = copy.deepcopy(net).double(), []
    batch = transformers.default_data_collator(rows())
    labels, mask, kind = batch["labels"], batch["attention_mask"], batch.pop("local_target")
    inner = next(m for m in net.modules() if isinstance(m, transformers.GPT2LMHeadModel))
    for layer in inner.transformer.h[:2]:
        layer.register_forward_hook(lambda _, __, hidden: seen.append(hidden))
    task = net.model(**batch).loss
    first = F.cross_entropy(
        inner.lm_head(inner.transformer.ln_f(seen[0]))[:, :-1].mT, labels[:, 1:]
    )
    pooling, dense = (term.head for term in list(net.objectives.values())[1].children())
    cells = [
        F.adaptive_avg_pool1d(h[m == 1].T, 3).flatten() for h, m in zip(seen[1], mask, strict=True)
    ]
    second = F.cross_entropy(F.linear(torch.stack(cells), pooling.weight, pooling.bias), kind)
    second = second + 2 * F.cross_entropy(F.linear(seen[1], dense.weight, dense.bias).mT, labels)
    trained = [p for p in net.parameters() if p.requires_grad]
    return torch.autograd.grad(task + (first + second) / 2, trained), (task, first, second)


def trainer_for(net, folder, batch=8, kind=None, **options):
    defaults = {"max_steps": 1, "learning_rate": 1.0, "optim": "sgd", "max_grad_norm": 0, "seed": 0}
    defaults |= {"lr_scheduler_type": "constant", "logging_steps": 1, "use_cpu": True}
    defaults |= {"per_device_train_batch_size": batch, "save_strategy": "no", "disable_tqdm": True}
    args = transformers.TrainingArguments(str(folder), **defaults | options)
    return (kind or integration.Trainer)(net, args, train_dataset=rows(), eval_dataset=rows())


def assert_one_step(folder, lora=False, tolerance=1e-4, **options):
    net = build(lora)
    batch = transformers.default_data_collator(rows())
    net.initialize(**batch)
    grads, losses = by_hand(net)
    before = [p.detach().clone() for p in net.parameters() if p.requires_grad]
    trainer = trainer_for(build(lora), folder, **options)
    trainer.train()
    after = [p for p in trainer.net.parameters() if p.requires_grad]
    steps = torch.cat([(a - b).flatten() for a, b in zip(before, after, strict=True)])
    assert_close([steps], [torch.cat([grad.flatten() for grad in grads])], tolerance)
    assert trainer.state.log_history[0]["loss"] == pytest.approx(losses[0].item(), rel=tolerance)
    return trainer, losses


class Calling(integration.TrainerMixin, transformers.Seq2SeqTrainer):
    """Another subclass, which calls the model itself."""

    def __init__(self, net, args, **options):
        args = transformers.Seq2SeqTrainingArguments(**args.to_dict() | {"hub_token": None})
        super().__init__(net, args, **options)

    def compute_loss(self, model, inputs, num_items_in_batch=None):
        return model(**inputs, num_items_in_batch=num_items_in_batch).loss


ACCUMULATING = {"batch": 2, "gradient_accumulation_steps": 4}
CHECKPOINTING = {"activation_checkpointing": True}


@pytest.mark.parametrize(
    "options",
    [
        ACCUMULATING,
        {"batch": 3, "gradient_accumulation_steps": 5},
        ACCUMULATING | CHECKPOINTING,
        ACCUMULATING | CHECKPOINTING | {"lora": True},
        ACCUMULATING | {"kind": Calling},
    ],
    ids=["accumulating", "a short last batch", "checkpointing", "LoRA", "a subclass"],
)
def test_a_step_is_that_of_one_large_batch(options, tmp_path):
    assert_one_step(tmp_path, **options)


def test_logging_and_evaluation(tmp_path):
    trainer, losses = assert_one_step(tmp_path)
    logged = [trainer.state.log_history[0][f"local_loss/transformer.h.{i}"] for i in (0, 1)]
    assert logged == pytest.approx([loss.item() for loss in losses[1:]], rel=1e-4)
    right = by_hand(trainer.net)[1][0].item()
    assert trainer.evaluate()["eval_loss"] == pytest.approx(right, rel=1e-4)


def in_half_precision():
    assert_one_step(ranks.folder(), tolerance=0.05, bf16=True, **ACCUMULATING)


def with_a_scaler():
    """accelerate makes a scaler only for a GPU, so this gives it one."""

    class Scaling(integration.Trainer):
        def create_accelerator_and_postprocess(self):
            super().create_accelerator_and_postprocess()
            self.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

        def _get_grad_norm(self, model, grad_norm=None):
            return 0.0

    assert_one_step(ranks.folder(), kind=Scaling, **ACCUMULATING)


def on_ranks(job):
    """accelerate keeps its set-up for the whole process, so these have processes of their own."""
    import accelerate

    size, rank = str(dist.get_world_size()), str(dist.get_rank())
    os.environ.update(WORLD_SIZE=size, LOCAL_WORLD_SIZE=size, RANK=rank, LOCAL_RANK=rank)
    os.environ.update(MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    job()


def on_two_ranks(**options):
    trainer, _ = assert_one_step(ranks.folder(), batch=2, gradient_accumulation_steps=2, **options)
    assert isinstance(trainer.model_wrapped, nn.parallel.DistributedDataParallel)


@pytest.mark.exhaustive
def test_two_ranks_and_mixed_precision(device, subtests):
    jobs = [on_two_ranks, partial(on_two_ranks, **CHECKPOINTING), with_a_scaler, in_half_precision]
    for name, error in ranks.outcomes(
        {repr(j): partial(on_ranks, j) for j in jobs}, device
    ).items():
        with subtests.test(name):
            ranks.reraise(error)


@pytest.mark.parametrize("lora", [False, True])
def test_resuming_with_the_heads(lora, tmp_path):
    options = {"batch": 2, "max_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01}
    options |= {"save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = (trainer_for(build(lora), tmp_path / name, **options) for name in "ab")
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(folder := tmp_path / "a/checkpoint-2"))
    torch.testing.assert_close(resumed.net.state_dict(), unbroken.net.state_dict(), rtol=0, atol=0)
    assert all("h/1." in key or key == "_extra_state" for key in torch.load(folder / "sidegrad.pt"))

    (folder / "sidegrad.pt").unlink()
    with pytest.raises(ValueError, match=r"sidegrad\.pt does not fit this net, or is missing"):
        trainer_for(build(lora), tmp_path / "c", **options).train(str(folder))


@pytest.mark.exhaustive
def test_a_checkpoint_loads_without_sidegrad(tmp_path):
    trainer = trainer_for(build(), tmp_path, save_strategy="steps", save_steps=1)
    trainer.train()
    script = (
        "import sys, transformers; sys.modules['sidegrad'] = None; "
        "model = transformers.GPT2LMHeadModel.from_pretrained(sys.argv[1]); "
        "print(model.lm_head.weight.abs().sum().item())"
    )
    found = run(sys.executable, "-c", script, tmp_path / "checkpoint-1").split()[-1]
    assert float(found) == pytest.approx(trainer.model.lm_head.weight.abs().sum().item())


def test_the_stock_trainer_is_refused_when_it_accumulates(tmp_path):
    net = sg.attach(tiny_gpt2(), {"transformer.h.0": half_square})
    options = ACCUMULATING | {"remove_unused_columns": False}
    with pytest.raises(RuntimeError, match=r"several backward.*sidegrad\.integrations"):
        trainer_for(net, tmp_path, kind=transformers.Trainer, **options).train()


@pytest.mark.parametrize("scale", [None, 1 / 2])
def test_accelerate_is_refused_when_it_accumulates_without_local_scale(scale):
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    net = sg.attach(toy(), {"1": half_square})
    prepared, optimizer = accelerator.prepare(net, torch.optim.SGD(net.parameters(), 1.0))
    with pytest.raises(RuntimeError, match="several backward") if scale is None else nullcontext():
        for _ in range(2):
            with accelerator.accumulate(prepared):
                accelerator.backward(prepared(one(), local_scale=scale).sum())
                optimizer.step(), optimizer.zero_grad()
    assert net.model[1].weight == (3 if scale is None else 3 - 14)


@pytest.mark.filterwarnings("ignore")
def test_lightning_is_refused_when_it_accumulates(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return self.net(x[0]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module, quiet = (
        Module(),
        {"barebones": True, "accelerator": "cpu", "default_root_dir": tmp_path},
    )
    module.net = sg.attach(nn.Linear(1, 1), half_square)
    trainer = lightning.Trainer(max_steps=1, accumulate_grad_batches=2, **quiet)
    with pytest.raises(RuntimeError, match=r"several backward.*local_scale"):
        trainer.fit(module, torch.utils.data.DataLoader(torch.ones(2, 1)))


def own_loss(outputs, labels, num_items_in_batch=None):
    return F.cross_entropy(outputs.logits[:, :-1].mT, labels[:, 1:])


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("loss", ["smoothing", "function"])
def test_a_loss_of_the_trainers_own(loss, lora, tmp_path):
    """The task's loss is the bare Trainer's, and the objectives still find the labels."""
    options = {"label_smoothing_factor": 0.1} if loss == "smoothing" else {}
    losses = []
    for net, kind in ((build(lora), None), (build(lora).remove(), transformers.Trainer)):
        trainer = trainer_for(net, tmp_path, kind=kind, **options)
        trainer.compute_loss_func = own_loss if loss == "function" else None
        trainer.train()
        losses.append(trainer.state.log_history[0])
    assert losses[0]["loss"] == pytest.approx(losses[1]["loss"], rel=1e-5)
    assert losses[0]["local_loss/" + "base_model.model." * lora + "transformer.h.0"] > 0


def stepping():
    reach = sg.Isolated(optimizer=partial(torch.optim.Adam, lr=0.01))
    model = tiny_gpt2().eval()  # as from_pretrained gives it
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    objectives = {"transformer.h.0": o.DenseCrossEntropy(16, shift=1)}
    return sg.attach(model, objectives, reach=reach, target=Argument("labels"))


def test_blocks_with_their_own_optimizers_resume(tmp_path):
    options = {"batch": 2, "max_steps": 4, "save_strategy": "steps", "save_steps": 2}
    unbroken, resumed = (trainer_for(stepping(), tmp_path / name, **options) for name in "ab")
    unbroken.net.weights = 0.5
    unbroken.train()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-2"))
    torch.testing.assert_close(resumed.net.state_dict(), unbroken.net.state_dict(), rtol=0, atol=0)
    assert dict(resumed.net.weights) == {"transformer.h.0": 0.5}
    with pytest.raises(ValueError, match=r"h.0.* would step on each accumulated batch"):
        trainer_for(stepping(), tmp_path, **ACCUMULATING).train()


def test_a_checkpoint_without_the_training_file_resumes(tmp_path):
    """Those of sidegrad 0.1 have none."""
    options = {"batch": 2, "max_steps": 2, "save_strategy": "steps", "save_steps": 1}
    unbroken, resumed = (trainer_for(build(), tmp_path / name, **options) for name in "ab")
    unbroken.train()
    (tmp_path / "a/checkpoint-1/sidegrad_training.pt").unlink()
    resumed.train(resume_from_checkpoint=str(tmp_path / "a/checkpoint-1"))
    torch.testing.assert_close(resumed.net.state_dict(), unbroken.net.state_dict(), rtol=0, atol=0)


def test_an_interrupted_save_leaves_the_older_file(tmp_path, monkeypatch):
    (trainer := trainer_for(build(), tmp_path)).train()
    trainer.save_model()
    before, save = (tmp_path / "sidegrad.pt").read_bytes(), torch.save

    def interrupted(state, path):
        if "sidegrad" in str(path).rpartition("/")[2]:
            path.write_bytes(b"cut")
            raise KeyboardInterrupt
        save(state, path)

    monkeypatch.setattr(torch, "save", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trainer.save_model()
    assert (tmp_path / "sidegrad.pt").read_bytes() == before


def test_an_optimizer_without_the_heads_is_refused(tmp_path):
    trainer = trainer_for(net := build(), tmp_path)
    trainer.optimizer = torch.optim.SGD(net.model.parameters())
    with pytest.raises(ValueError, match=r"lacks the head of layer.*net\.parameters"):
        trainer.train()


def test_a_forward_that_is_replaced_after_attach(tmp_path):
    """As Liger's kernels do when training starts."""
    trainer = trainer_for(net := build(), tmp_path)
    for layer in net.model.transformer.h:
        layer.forward = MethodType(lambda s, *a, **k: type(s).forward(s, *a, **k), layer)
    trainer.train()
    assert len(net.losses) == 2


@pytest.mark.filterwarnings("ignore")
@pytest.mark.peers
def test_trl(tmp_path):
    trl, peft, datasets = map(pytest.importorskip, ("trl", "peft", "datasets"))
    words = pytest.importorskip("tokenizers").models.WordLevel({str(i): i for i in range(16)}, "0")
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=pytest.importorskip("tokenizers").Tokenizer(words), eos_token="0"
    )
    data = datasets.Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows()])

    class Ours(integration.TrainerMixin, trl.SFTTrainer):
        pass

    def train(kind, layer="transformer.h.0", **options):
        net = sg.attach(tiny_gpt2(), {layer: half_square})
        args = trl.SFTConfig(str(tmp_path), max_steps=1, use_cpu=True, bf16=False, report_to=[])
        kind(net, args, train_dataset=data, processing_class=tokenizer, **options).train()
        return net

    assert len(train(Ours).losses) == 1
    with pytest.raises(ValueError, match="get_peft_model, and then attach"):
        train(Ours, peft_config=peft.LoraConfig("CAUSAL_LM", fan_in_fan_out=True))
    with pytest.raises(RuntimeError, match=r'layer "transformer.h.0" never runs.*TrainerMixin'):
        train(trl.SFTTrainer)
    with pytest.raises(RuntimeError, match=r'layer "lm_head".*Select the last norm'):
        train(Ours, "lm_head")


@pytest.mark.filterwarnings("ignore")
def test_lightnings_average_with_unsized_heads(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Module(lightning.LightningModule):
        def training_step(self, x):
            return self.net(x, local_target=[0, 1]).sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters())

    module, average = Module(), lightning.pytorch.callbacks.EMAWeightAveraging(decay=0.5)
    module.net = sg.attach(nn.Linear(1, 1), o.CrossEntropy(2))
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=3, accelerator="cpu", callbacks=[average], **quiet)
    trainer.fit(module, torch.utils.data.DataLoader(torch.ones(6, 1), 2))
    assert module.net.objectives[""].head.weight.shape == (2, 1)


def small_stepping():
    reach = sg.Isolated(optimizer=partial(torch.optim.Adam, lr=0.01))
    model = tiny_gpt2()
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    objectives = dict.fromkeys(["transformer.wpe", "transformer.h.1"], half_square)
    return sg.attach(model, objectives, reach={"transformer.wpe": reach})


def test_the_training_file_of_format_1_loads_whole(tmp_path):
    """The file is a release's output. Never regenerate it; add a file for each new format."""
    options = {"batch": 2, "max_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer_for(small_stepping(), tmp_path, **options).train()
    stored = Path(__file__).with_name("training_format_1.pt")
    shutil.copy(stored, tmp_path / "checkpoint-1/sidegrad_training.pt")
    trainer = trainer_for(small_stepping(), tmp_path / "resumed", **options)
    found = {}

    class BeforeAnyStep(transformers.TrainerCallback):
        def on_train_begin(self, *_, **__):
            found.update(copy.deepcopy(trainer.net.optimizers["transformer.wpe"].state_dict()))

    trainer.add_callback(BeforeAnyStep)
    trainer.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    share = sg.Share(0.25, conflict="drop")
    assert dict(trainer.net.weights) == {"transformer.wpe": 0.5, "transformer.h.1": share}
    expected = torch.load(stored)["optimizers"]["transformer.wpe"]["state"]
    torch.testing.assert_close(found["state"], expected, check_device=False, rtol=0, atol=0)
