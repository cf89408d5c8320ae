"""Refuse a head that gets gradients while no optimizer holds it."""

from collections.abc import Mapping, Sequence

from torch import Tensor, nn

from sidegrad._loop.weights import WeightsThen
from sidegrad._protocol import state_of
from sidegrad._text import label
from sidegrad._torch import private
from sidegrad._torch.sizing import INITIALIZE, has_no_size

# In optimizer steps. A head's optimizer is seen only when it steps, which may be later.
_PATIENCE = 2


class HeadCheck:
    """It counts the model's steps. If the model only passes gradients on, it counts any step."""

    def __init__(self, objectives: Mapping[str, object]) -> None:
        self.objectives = objectives
        self.model: Sequence[Tensor] = ()  # its parameters
        self.held: set[int] = set()  # the parameters that some optimizer has stepped
        self.unheld = list(objectives)  # the layers that are still watched
        self.since: dict[str, tuple[int, WeightsThen]] = {}  # the step of a head's first gradient
        self.steps = 0
        self.is_due = False  # whether a backward has come since the latest step
        self.takes_any_step = False
        self.trained: list[tuple[Tensor, int]] = []  # what that backward reached in the model

    def in_backward(self, model: Sequence[Tensor], has_open_input: bool) -> None:
        self.model = model
        self.takes_any_step = has_open_input and self.held.isdisjoint(map(id, model))
        private.after_backward(self._note_gradients)

    def before_step(self, held: set[int], is_of_model: bool) -> None:
        self.held |= held
        if self.is_due and (is_of_model or self.takes_any_step):
            self.is_due = False
            self._refuse()
            self.steps += 1

    def refuse_other_ranks(self, matrices: Sequence[Tensor]) -> None:
        """A head's weight counts as a matrix until it has a size."""
        if not (others := {id(p) for p in matrices if p.ndim != 2}):
            return
        for name, head in self.objectives.items():
            if not others.isdisjoint(map(id, state_of(head))):
                raise RuntimeError(
                    f"Muon takes only matrices, and has a weight of the head of {label(name)} "
                    f"that turned out to be none. {INITIALIZE} before you group the parameters."
                )

    def before_call(self) -> None:
        """Notice a step that no `Optimizer` took."""
        if self.is_due and self.trained and all(private.version(p) != v for p, v in self.trained):
            self.is_due = False
            self.steps += 1
            self._refuse()

    def _note_gradients(self) -> None:
        for name, own in self._own().items():
            if name not in self.since and any(p.grad is not None for p in own):
                self.since[name] = self.steps, WeightsThen(own)
        self.trained = [(p, private.version(p)) for p in self.model if p.grad is not None]
        self.is_due = True
        self.takes_any_step |= not any(p.requires_grad for p in self.model)

    def _own(self) -> dict[str, list[Tensor]]:
        """The trainable parameters of each watched head. Those with none at all are dropped."""
        found, known = {}, self.held.union(map(id, self.model))
        for name in self.unheld:
            head = self.objectives.get(name)
            own = private.contents(head)[1] if isinstance(head, nn.Module) else []
            if own := [p for p in own if id(p) not in known]:
                found[name] = [p for p in own if p.requires_grad and not has_no_size(p)]
        self.unheld = list(found)
        return found

    def _refuse(self) -> None:
        for name, own in self._own().items():
            if not own or name not in self.since or self.steps - self.since[name][0] < _PATIENCE:
                continue
            if self.since[name][1].changed():  # it is updated by hand
                self.unheld.remove(name)
                continue
            raise RuntimeError(
                f"The head of {label(name)} gets gradients, but no optimizer has stepped it. "
                "Build the optimizer from net.parameters(), and not from model.parameters(). If a "
                "trainer builds it, call sg.add_new_parameters(optimizer, net). "
                "If the head's own optimizer steps less often, call its step() once before "
                f'training. To keep it fixed, call net.objectives["{name}"].requires_grad_(False). '
                "This holds with return_local_loss=True too."
            )
