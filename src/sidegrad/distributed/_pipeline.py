"""One rank's part of a net whose isolated blocks have their own optimizers."""

from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from sidegrad import _checks
from sidegrad._api.wrapper import Attached
from sidegrad._engine.sources import LocalTarget
from sidegrad._protocol import state_of
from sidegrad._text import describe, label
from sidegrad._torch import trees
from sidegrad._torch.modules import is_plain_sequential
from sidegrad._torch.private import registries
from sidegrad.distributed._links import Links


class Pipeline:
    """Keeps this rank's blocks of `net`, and drops the rest. All ranks start from the same net.

    The model is an `nn.Sequential`, nested or not, and each cut is an `Isolated` with an optimizer.
    Activations and targets go forward, and no gradient comes back. The last rank also has what
    follows the last cut, which `task_loss(output, target)` trains. Its optimizer is built as that
    cut's is.

    `blocks` says how many each rank gets; by default they are spread evenly. At most `depth`
    batches are under way from a rank. All methods but those for the state need all ranks.
    """

    def __init__(
        self,
        net: Attached,
        task_loss: Callable[[Any, Any], Tensor] | None = None,
        *,
        blocks: Sequence[int] | None = None,
        device: torch.device | str = "cpu",
        depth: int = 2,
        timeout: timedelta = timedelta(minutes=10),
    ) -> None:
        if not isinstance(net, Attached):
            raise TypeError(f"Expected the wrapper that attach returned, found {describe(net)}.")
        if not dist.is_initialized():
            raise RuntimeError("Call torch.distributed.init_process_group() first, under torchrun.")
        _checks.count(depth, "depth")
        rank, ranks = dist.get_rank(), dist.get_world_size()
        parts = _parts(net, ranks, blocks)
        _check_tail(net, parts[-1], task_loss)
        self._links = Links(torch.device(device), depth, timeout)
        last_cut = [name for name, _ in parts[-1] if name in net._partition.cuts][-1]
        self._build = net._partition.cuts[last_cut].optimizer
        for name, _ in (layer for i, part in enumerate(parts) if i != rank for layer in part):
            path, _, key = name.rpartition(".")
            registries(net.model.get_submodule(path))[2][key] = nn.Identity()
        net._keep_only({module for _, layer in parts[rank] for module in layer.modules()})
        self.net, self.task_loss = net.to(device), task_loss
        self.is_first, self.is_last = rank == 0, rank == ranks - 1
        self._tail: dict[None, torch.optim.Optimizer] | None = None

    @property
    def optimizers(self) -> dict[str | None, torch.optim.Optimizer]:
        """This rank's, by the name of the cut. None is for what follows the last cut."""
        return {**self.net.optimizers, **(self._tail or {})}  # type: ignore[dict-item]

    def initialize(self, batch: Any = None) -> None:
        """Size the heads and build the optimizers, from the first rank's `(input, target)`."""

        def work(x: Any, target: Any) -> Any:
            self._initialize(x, target)
            with torch.no_grad():
                return self.net.eval()(x)

        self._run([batch], work)

    def train(
        self, batches: Iterable[Any] | None, after_step: Callable[[], Any] | None = None
    ) -> None:
        """One step on each `(input, target)` in `batches`, which only the first rank reads.

        `after_step()` is for schedules and logs.
        """

        def work(x: Any, target: Any) -> Any:
            if self._tail is None:
                self._initialize(x, target)
            output = self.net.train()(x, local_target=target)
            if self.is_last and self.task_loss is not None:
                self.task_loss(output, target).backward()
                for optimizer in (self._tail or {}).values():
                    optimizer.step()
                    optimizer.zero_grad()
            if after_step is not None:
                after_step()
            return output

        self._run(batches, work)

    def evaluate(
        self, batches: Iterable[Any] | None, score: Callable[[Any, Any], Any]
    ) -> list[Any]:
        """`score(output, target)` of the whole model in eval mode, by batch, on every rank."""
        scores = []

        def work(x: Any, target: Any) -> Any:
            output = self.net.eval()(x)
            if self.is_last:
                scores.append(trees.map_tensors(Tensor.cpu, score(output, target)))
            return output

        with torch.no_grad():
            return self._run(batches, work, scores)  # type: ignore[no-any-return]

    def state_dict(self) -> dict[str, Any]:
        """This rank's state. The union of all ranks' `"net"` loads into the whole wrapper."""
        optimizers = {name: each.state_dict() for name, each in self.optimizers.items()}
        return {"net": self.net.state_dict(), "optimizers": optimizers}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Resume from what the same rank saved. Call `initialize` first."""
        if state["optimizers"].keys() != self.optimizers.keys():
            raise ValueError(
                f"The state has optimizers for {list(state['optimizers'])}, and this rank for "
                f"{list(self.optimizers)}. Call initialize first, and load this rank's own file."
            )
        self.net.load_state_dict(state["net"])
        for name, optimizer in self.optimizers.items():
            optimizer.load_state_dict(state["optimizers"][name])

    def _initialize(self, x: object, target: object) -> None:
        self.net.initialize(x, local_target=target)
        rest = [p for p in self.net.block_parameters()[None] if p.requires_grad]
        if self._tail is None:
            trains = self.is_last and self.task_loss is not None and rest
            self._tail = {None: self._build(rest)} if trains and self._build else {}

    def _run(self, batches: Any, work: Callable[[Any, Any], Any], result: object = None) -> Any:
        links = self._links
        try:
            for batch in batches if self.is_first else links.received():
                if not isinstance(batch, tuple | list) or len(batch) != 2:
                    raise TypeError(
                        f"Expected a batch as (input, target), found {describe(batch)}."
                    )
                x, target = trees.map_tensors(lambda t: t.to(links.device), batch)
                output = work(x, target)
                if not self.is_last:
                    links.send((output, target))
            if not self.is_last:
                links.send(None)
            return links.shared(result)
        except BaseException:
            links.close()
            raise


def _check_tail(net: Attached, layers: list[tuple[str, nn.Module]], task_loss: object) -> None:
    last = max(i for i, (name, _) in enumerate(layers) if name in net._partition.cuts)
    if task_loss is not None:
        return
    for name, layer in layers[last + 1 :]:
        if any(p.requires_grad for p in layer.parameters()):
            raise ValueError(
                f"{label(name)} follows the last cut, so with no task_loss it would never train. "
                "Pass task_loss, or freeze that layer."
            )


def _layers(module: nn.Module, name: str, selected: set[nn.Module]) -> list[tuple[str, nn.Module]]:
    """The chain of layers, through the Sequentials that are not selected themselves."""
    if not is_plain_sequential(module) or module in selected:
        return [(name, module)]
    children = registries(module)[2].items()
    return [
        layer
        for key, child in children
        for layer in _layers(child, f"{name}.{key}".lstrip("."), selected)
    ]


def _parts(
    net: Attached, ranks: int, blocks: Sequence[int] | None
) -> list[list[tuple[str, nn.Module]]]:
    """Each rank's layers. Everything is checked here, before the net is changed."""
    chain, cuts = _layers(net.model, "", {site.module for site in net._sites}), net._partition.cuts
    ends = [i + 1 for i, (name, _) in enumerate(chain) if name in cuts]
    for name, cut in cuts.items():
        if not name or name not in dict(chain):
            raise ValueError(
                f"{label(name)} is isolated, but not all of its parents are nn.Sequentials, so "
                "the model cannot be divided there. Put the model's parts into an nn.Sequential, "
                "and isolate those."
            )
        if cut.optimizer is None or cut.window > 1:
            raise ValueError(
                f"{label(name)} needs its own optimizer, since no gradient comes back from the "
                "next rank. Pass reach=sg.Isolated(optimizer=...), with a window of 1."
            )
    for name, objective in net.objectives.items():
        inner = objective.modules() if isinstance(objective, nn.Module) else ()
        if any(vars(part).get("gather") for part in inner):
            raise ValueError(
                f"The objective of {label(name)} gathers from all ranks, but only one rank has "
                "that layer. Pass gather=False."
            )
    if other := next((s for s in net.local_sources if not isinstance(s, LocalTarget)), None):
        raise ValueError(
            f"A rank sees only local_target, and not {other}. Pass that in the target."
        )
    if blocks is None:
        blocks = [len(ends) * (i + 1) // ranks - len(ends) * i // ranks for i in range(ranks)][::-1]
    if len(blocks) != ranks or sum(blocks) != len(ends) or min(blocks) < 1:
        raise ValueError(
            f"Expected at least one of the {len(ends)} isolated blocks for each of {ranks} ranks, "
            f"found {list(blocks)}."
        )
    stops = [*(ends[count - 1] for count in list(accumulate(blocks))[:-1]), len(chain)]
    parts = [chain[start:stop] for start, stop in zip([0, *stops], stops, strict=False)]
    owners: dict[int, int] = {}
    for rank, part in enumerate(parts):
        modules = {module for _, layer in part for module in layer.modules()}
        heads = [(s.name, net.objectives.get(s.name)) for s in net._sites if s.module in modules]
        for name, holder in (*part, *heads):
            if any(owners.setdefault(id(tensor), rank) != rank for tensor in state_of(holder)):
                raise ValueError(
                    f"{label(name)} shares a tensor with another rank. Give each its own copy."
                )
    return parts
