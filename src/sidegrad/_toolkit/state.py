"""State that a backward updates and the next forward reads."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from sidegrad._text import describe
from sidegrad._torch.compiling import uncompiled
from sidegrad._torch.extra_passes import in_second_pass
from sidegrad._torch.private import (
    after_backward,
    backward_id,
    checkpoint_notes,
    running_node_name,
    transforms_active,
)


class BackwardState(nn.Module):
    """A tensor that a backward may change for the next forward. It is the buffer `value`.

    >>> steps = BackwardState(torch.zeros(()))
    >>> loss = torch.ones((), requires_grad=True) * 2
    >>> _ = loss.register_hook(lambda grad: steps.update(lambda value: value + grad))
    >>> loss.backward()
    >>> steps.read()
    tensor(1.)
    """

    value: Tensor
    needs_forward = True  # an objective that holds one must read it in its own forward

    def __init__(self, initial: Tensor) -> None:
        super().__init__()
        if not isinstance(initial, Tensor):
            raise TypeError(f"Expected the initial state as a tensor, found {describe(initial)}.")
        self.register_buffer("value", initial.detach().clone())

    @uncompiled("BackwardState is read outside compiled graphs. Use fullgraph=False.")
    def read(self) -> Tensor:
        """A copy of the value, safe to save. A checkpoint's recomputation gets its forward's."""
        if running_node_name() == "CheckpointFunctionBackward":
            raise RuntimeError(
                "A reentrant checkpoint cannot read a BackwardState as its forward did. Pass "
                "use_reentrant=False to checkpoint."
            )
        checkpoints = checkpoint_notes()
        value = next((notes[self] for notes in checkpoints if self in notes), None)
        if value is None and not checkpoints:
            return self.value.clone()
        value = self.value.clone() if value is None else value
        for notes in checkpoints:
            notes[self] = value
        return value.clone()

    def update(self, change: Callable[[Tensor], Tensor]) -> None:
        """Call this in a backward. When that has ended well, the value becomes `change(value)`."""
        if not callable(change):
            raise TypeError(
                f"Expected a function from the old value to the new, found {describe(change)}. "
                "Write state.update(lambda value: ...)."
            )
        if backward_id() is None or transforms_active():
            raise RuntimeError(
                "BackwardState.update works only inside a backward, and not under torch.func. "
                "Elsewhere, write to state.value."
            )
        if not in_second_pass():  # a block's local pass; the user's pass comes here too
            after_backward(partial(self._commit, change))

    @torch.no_grad()
    def _commit(self, change: Callable[[Tensor], Tensor]) -> None:
        new = change(self.value.clone())
        if not isinstance(new, Tensor) or new.shape != self.value.shape:
            raise ValueError(
                f"Expected the update to return the state's shape {tuple(self.value.shape)}, found "
                f"{describe(new)}. The state is unchanged."
            )
        self.value.copy_(new)

    def extra_repr(self) -> str:
        return describe(self.value)
