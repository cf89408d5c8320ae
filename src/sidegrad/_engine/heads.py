"""Refuse a head that gets gradients while no optimizer holds it."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.autograd.graph import increment_version

from sidegrad._text import label
from sidegrad._torch import private
from sidegrad._torch.sizing import has_no_size

# In optimizer steps of the model. A head's optimizer is seen only when it steps, possibly later.
_PATIENCE = 2


class HeadCheck:
    def __init__(self, model: nn.Module, objectives: Any) -> None:
        self.model, self.objectives = model, objectives
        self.held: set[int] = set()  # the parameters of heads that some optimizer has stepped
        self.unheld = list(objectives)  # the layers that are still watched
        self.since: dict[str, tuple[int, int]] = {}  # the step of a first gradient; its version
        self.steps = 0
        self.trained: list[tuple[Tensor, int]] = []  # what the latest backward reached in the model

    def in_backward(self) -> None:
        if self.unheld:
            private.after_backward(self._note_gradients)

    def before_step(self, held: set[int]) -> None:
        stepping = [p for p in private.contents(self.objectives)[1] if id(p) in held]
        # A fused step does not do this, and a pending backward would use the new values.
        increment_version([p for p in stepping if p.grad is not None])
        if self.unheld:
            self.held.update(map(id, stepping))
        if self.trained and not held.isdisjoint(map(id, private.contents(self.model)[1])):
            self.trained = []
            self._refuse()
            self.steps += 1

    def before_call(self) -> None:
        if self.trained and all(private.version(p) != before for p, before in self.trained):
            self.trained, self.steps = [], self.steps + 1
            self._refuse()

    def _note_gradients(self) -> None:
        shared = private.contents(self.model)[1]
        for name, own in self._own(shared).items():
            if any(p.grad is not None for p in own):
                self.since.setdefault(name, (self.steps, versions(own)))
        self.trained = [(p, private.version(p)) for p in shared if p.grad is not None]

    def _own(self, shared: list[Tensor]) -> dict[str, list[Tensor]]:
        """The trainable parameters of each watched head. Those with none at all are dropped."""
        found, known = {}, set(map(id, shared))
        for name in self.unheld:
            head = self.objectives.get(name)
            own = private.contents(head)[1] if isinstance(head, nn.Module) else []
            if own := [p for p in own if id(p) not in known and id(p) not in self.held]:
                found[name] = [p for p in own if p.requires_grad and not has_no_size(p)]
        self.unheld = list(found)
        return found

    def _refuse(self) -> None:
        for name, own in self._own(private.contents(self.model)[1]).items():
            step, version = self.since.get(name, (self.steps, versions(own)))
            if version != versions(own):  # it is updated by hand
                self.unheld.remove(name)
            elif own and self.steps - step >= _PATIENCE:
                raise RuntimeError(
                    f"The head of {label(name)} gets gradients, but no optimizer has stepped it. "
                    "Build the optimizer from net.parameters(), and not from model.parameters(). "
                    "If the head's own optimizer steps less often, call its step() once before "
                    "training. To keep it fixed, call "
                    f'net.objectives["{name}"].requires_grad_(False). This holds with '
                    "return_local_loss=True too."
                )


def versions(parameters: Iterable[Tensor]) -> int:
    return sum(map(private.version, parameters))
