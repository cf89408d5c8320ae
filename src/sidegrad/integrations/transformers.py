"""The Trainer of transformers, for a wrapper. It needs the extra `sidegrad[transformers]`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from sidegrad._api.wrapper import Attached
from sidegrad._protocol import state_of
from sidegrad._text import describe
from sidegrad._torch import trees

__all__ = ["Trainer", "TrainerMixin"]

_HEADS_FILE = "sidegrad.pt"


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
                "sidegrad's Trainer serves one process, or one for each device under DDP. Start it "
                "with torchrun, and leave out deepspeed and fsdp."
            )
        if base.place_model_on_device:
            self.net.to(self.args.device)
        self._portions: Iterator[dict[str, Any]] = iter(())
        self._is_initialized = False
        self._logged: dict[str, tuple[Tensor, int]] = {}

    def train(self, *args: Any, **kwargs: Any) -> Any:
        base: Any = self
        if any(map(is_lazy, state_of(self.net))):
            with torch.random.fork_rng([]):
                inputs = base._prepare_inputs(dict(next(iter(base.get_train_dataloader()))))
            with self.accelerator.autocast():
                self.net.initialize(**_arguments(inputs))
            self._is_initialized = True
        return self._base().train(*args, **kwargs)

    def create_optimizer(self, model: nn.Module | None = None) -> Any:
        return self._base().create_optimizer(self.net)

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
        ours = {"local_target": target, "local_scale": self.accelerator.scaler or 1.0}
        ours["local_portions"] = next(self._portions, {})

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
            torch.save(self._own_state(), Path(output_dir or self.args.output_dir, _HEADS_FILE))

    def _load_from_checkpoint(self, resume_from_checkpoint: str, *args: Any, **kwargs: Any) -> None:
        self._load_own_state(resume_from_checkpoint)
        self._base()._load_from_checkpoint(resume_from_checkpoint, *args, **kwargs)

    def _load_best_model(self) -> None:
        self._load_own_state(self.state.best_model_checkpoint)  # type: ignore[attr-defined]
        self._base()._load_best_model()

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
    `local_loss/<layer>`. A checkpoint is the model's own, plus the heads in `sidegrad.pt`.
    """


def _arguments(inputs: dict[str, Any]) -> dict[str, Any]:
    """Those of a call of the wrapper."""
    return {"local_target": inputs.get("labels"), **inputs}


def _take_target(inputs: dict[str, Any]) -> Any:
    return inputs.pop("local_target", inputs.get("labels"))


def _as_tensors(count: Any, samples: int, device: torch.device) -> Any:
    if isinstance(count, list):
        return [_as_tensors(part, samples, device) for part in count]
    return torch.as_tensor(samples if count is None else count).to(device, torch.float32, copy=True)
