"""The Trainer of transformers, for a wrapper. It needs the extra `sidegrad[transformers]`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._api.wrapper import Attached
from sidegrad._engine.share import Share
from sidegrad._protocol import state_of
from sidegrad._text import describe, label
from sidegrad._torch import trees

__all__ = ["Trainer", "TrainerMixin"]

_HEADS_FILE = "sidegrad.pt"
_TRAINING_FILE = "sidegrad_training.pt"  # the weights, and the optimizers of isolated blocks
_TRAINING_FORMAT = 1


class TrainerMixin:
    """Put this before another subclass of `transformers.Trainer`, and pass the wrapper as `model`.

    The attribute `model` is then the bare model, which is evaluated and saved as usual, and `net`
    is the wrapper. `local_target` is the batch's entry of that name, or else its labels.
    """

    args: Any
    accelerator: Any

    def __init__(self, model: Attached, *args: Any, **kwargs: Any) -> None:
        if not isinstance(model, Attached):
            raise TypeError(f"Expected the wrapper that attach returned, found {describe(model)}.")
        self.net = model
        self._base().__init__(model.model, *args, **kwargs)
        base: Any = self
        if base.is_deepspeed_enabled or base.is_fsdp_enabled or self.args.n_gpu > 1:
            raise ValueError(
                "sidegrad's Trainer supports one process, or one for each device under DDP. Start "
                "it with torchrun, and leave out deepspeed and fsdp."
            )
        if base.model is not model.model:
            raise ValueError(
                "The trainer has wrapped the model, as peft_config does, so no objective would "
                "run. Add the adapters yourself with get_peft_model, and then attach."
            )
        if base.place_model_on_device:
            self.net.to(self.args.device)
        self._portions: Iterator[dict[str, Any]] = iter(())
        self._is_initialized = False
        self._logged: dict[str, tuple[Tensor, int]] = {}

    def train(self, *args: Any, **kwargs: Any) -> Any:
        base: Any = self
        if (self.args.fp16_full_eval or self.args.bf16_full_eval) and not base.is_model_parallel:
            self.net.to(self.args.device)  # the Trainer would move only the model, and later
        if self.net.steps_in_forward and self.args.gradient_accumulation_steps > 1:
            raise ValueError(
                f"{label(self.net.steps_in_forward[0])} has its own optimizer, which would step "
                "on each accumulated batch. Set gradient_accumulation_steps=1, or remove "
                "optimizer= from sg.Isolated."
            )
        if self.net.steps_in_forward or any(map(is_lazy, state_of(self.net))):
            with torch.random.fork_rng([]):
                inputs = base._prepare_inputs(dict(next(iter(base.get_train_dataloader()))))
            with self.accelerator.autocast():
                self.net.initialize(**_arguments(inputs))
            self._is_initialized = True
        return self._base().train(*args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        optimizer = self._base().create_optimizer(self.net)
        groups = [
            g for each in (optimizer, *self.net.optimizers.values()) for g in each.param_groups
        ]
        held = {id(p) for group in groups for p in group["params"]} | set(
            map(id, state_of(self.net.model))
        )
        for name, objective in self.net.objectives.items():
            if any(t.requires_grad and id(t) not in held for t in state_of(objective)):
                raise ValueError(
                    f"The optimizer lacks the head of {label(name)}. Build it from "
                    "net.parameters(), and not from model.parameters()."
                )
        return optimizer

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> Any:
        batches, items = self._base().get_batch_samples(*args, **kwargs)
        if batches and not self._is_initialized:  # an objective may count by what it has seen
            with self.accelerator.autocast():
                self.net.initialize(**_arguments(self._base()._prepare_inputs(dict(batches[0]))))
            self._is_initialized = True
        self._portions = iter(self._portions_of(batches))
        return batches, items

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        base, inputs = self, dict(inputs)
        target = base._prepare_input(_take_target(inputs))  # type: ignore[attr-defined]
        # local_portions already divides for accumulation, so local_scale needs no factor.
        ours = {"local_target": target, "local_scale": (self.accelerator.scaler or 1.0, 1.0)}
        ours["local_portions"] = next(self._portions, {})
        if "labels" in inputs:  # the Trainer takes them away for a loss of its own
            ours["local_arguments"] = {"labels": base._prepare_input(inputs["labels"])}  # type: ignore[attr-defined]

        def add_ours(_: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
            return args, ours | kwargs

        # A hook, since a subclass may call the model in its own way.
        with self.net.register_forward_pre_hook(add_ours, with_kwargs=True):
            loss = self._base().training_step(model, inputs, *args, **kwargs)
        for name, value in self.net.losses.items():
            total, count = self._logged.get(name, (0, 0))
            self._logged[name] = total + value.to(self.args.device), count + 1
        return loss

    def prediction_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        _take_target(inputs := dict(inputs))
        with self.accelerator.autocast():
            return self._base().prediction_step(model, inputs, *args, **kwargs)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        if "loss" in logs and len(self.net.objectives):
            found = [self._logged.get(name, (0, 0)) for name in self.net.objectives]
            table = torch.tensor([[float(total), count] for total, count in found])
            table = self.accelerator.reduce(table.to(self.args.device), "sum")
            for name, (total, count) in zip(self.net.objectives, table.tolist(), strict=True):
                if count:
                    logs[f"local_loss/{name or 'model'}"] = total / count
            self._logged = {}
        self._base().log(logs, *args, **kwargs)

    def _base(self) -> Any:
        return super()

    def _portions_of(self, batches: list[Any]) -> list[dict[str, Any]]:
        """For each batch and objective, its part of all that the step's mean is over."""
        counts = []
        for batch in batches:
            own = self.net.count_local(**_arguments(dict(batch)))
            samples = len(trees.tensors({k: v for k, v in batch.items() if k != "local_target"})[0])
            counts.append({n: _as_tensors(c, samples, self.args.device) for n, c in own.items()})
        if not counts or not counts[0]:
            return counts
        table = torch.stack([torch.stack(trees.tensors(own)) for own in counts])
        totals = table.sum(0)
        if self.args.average_tokens_across_devices:  # DDP takes the mean over ranks
            totals = self.accelerator.reduce(totals, "mean")
        rows = zip(counts, table / totals.where(totals > 0, 1), strict=True)
        return [trees.replaced(own, trees.tensors(own), row.unbind()) for own, row in rows]

    def _set_signature_columns_if_needed(self) -> None:
        self._base()._set_signature_columns_if_needed()
        columns = self._signature_columns  # type: ignore[attr-defined]
        named = [getattr(source, "keyword", None) for source in self.net.local_sources]
        columns += [name for name in ("local_target", *named) if name and name not in columns]

    def _wrap_model(self, model: nn.Module, training: bool = True, *args: Any, **kw: Any) -> Any:
        if training:
            return self.accelerator.prepare(self.net) if model is self.net.model else model
        return self._base()._wrap_model(model, training, *args, **kw)

    def _save(self, output_dir: str | None = None, *args: Any, **kwargs: Any) -> None:
        self._base()._save(output_dir, *args, **kwargs)
        if self.args.should_save:
            folder = output_dir or self.args.output_dir
            _save_whole(self._own_state(), Path(folder, _HEADS_FILE))
            _save_whole(self._training_state(), Path(folder, _TRAINING_FILE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        training = self._stored_training_state(resume_from_checkpoint)
        self._load_own_state(resume_from_checkpoint)
        for name, state in training["optimizers"].items():
            self.net.optimizers[name].load_state_dict(state)
        for name, (size, conflict) in training["weights"].items():
            present = _size_of(self.net.weights[name])
            if isinstance(present, Tensor):  # a schedule holds that very tensor
                size = present.copy_(torch.as_tensor(size))
            self.net.weights[name] = size if conflict is None else Share(size, conflict=conflict)
        self._base()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._load_own_state(self.state.best_model_checkpoint)  # type: ignore[attr-defined]
        self._base()._load_best_model()

    def _training_state(self) -> dict[str, Any]:
        weights = {
            n: (_size_of(w), getattr(w, "conflict", None)) for n, w in self.net.weights.items()
        }
        optimizers = {name: each.state_dict() for name, each in self.net.optimizers.items()}
        return {"format": _TRAINING_FORMAT, "weights": weights, "optimizers": optimizers}

    def _stored_training_state(self, folder: str) -> dict[str, Any]:
        """Checkpoints of sidegrad 0.1 have none."""
        if not (path := Path(folder, _TRAINING_FILE)).is_file():
            return {"weights": {}, "optimizers": {}}
        stored: dict[str, Any] = torch.load(path, "cpu", weights_only=True)
        own = self._training_state()
        fits = stored["format"] == own["format"]
        if not fits or any(
            stored[part].keys() != own[part].keys() for part in ("weights", "optimizers")
        ):
            raise ValueError(
                f"{path} does not fit this net, or is from a later sidegrad. Attach as you did "
                "when it was saved."
            )
        return stored

    def _own_state(self) -> dict[str, Any]:
        """The wrapper's state, without the model's, even where a head shares that."""
        of_model, state = set(map(id, state_of(self.net.model))), self.net.state_dict()
        held = self.net.state_dict(keep_vars=True).items()
        return {
            k: state[k] for k, v in held if not k.startswith("model.") and id(v) not in of_model
        }

    def _load_own_state(self, folder: str) -> None:
        path, wanted = Path(folder, _HEADS_FILE), self._own_state().keys() - {"_extra_state"}
        stored = torch.load(path, "cpu", weights_only=True) if path.is_file() else {}
        if odd := sorted(wanted ^ (stored.keys() - {"_extra_state"})):
            raise ValueError(
                f'{path} does not fit this net, or is missing: only one of the two has "{odd[0]}". '
                "Attach as you did when it was saved. To start from the model alone, load that "
                "with from_pretrained, and do not resume."
            )
        self.net.load_state_dict(stored, strict=False)


class Trainer(TrainerMixin, transformers.Trainer):
    """`transformers.Trainer` with the wrapper as its `model`. The task's loss is the bare model's.

    Local gradients are injected at the scale of one large batch. Their losses are logged as
    `local_loss/<layer>`. A checkpoint is the model's own, plus the heads in `sidegrad.pt`, and
    the weights and the blocks' optimizers in `sidegrad_training.pt`.
    """


def _size_of(weight: Any) -> Any:
    return weight.fraction if isinstance(weight, Share) else weight


def _save_whole(state: dict[str, Any], path: Path) -> None:
    """An interrupted save leaves the older file as it was."""
    torch.save(state, unfinished := path.with_suffix(".unfinished"))
    unfinished.replace(path)


def _arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call of the wrapper."""
    return {"local_target": inputs.get("labels"), **inputs}


def _take_target(inputs: dict[str, Any]) -> Any:
    return inputs.pop("local_target", inputs.get("labels"))


def _as_tensors(count: Any, samples: int, device: torch.device) -> Any:
    if isinstance(count, list):
        return [_as_tensors(part, samples, device) for part in count]
    return torch.as_tensor(samples if count is None else count).to(device, torch.float32, copy=True)
