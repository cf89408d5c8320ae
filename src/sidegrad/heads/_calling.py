"""How an objective checks and calls a head, its own or the user's."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from sidegrad._masks import flags_of, zeroed
from sidegrad._protocol import keywords_of
from sidegrad._torch.precision import autocast_dtype, type_for
from sidegrad._torch.private import is_observed
from sidegrad.heads._defaults import ConvProjection, PooledProjection
from sidegrad.heads._layer import Pointwise, shrunk
from sidegrad.heads._mlp import MLP

Head = Callable[[Tensor], Tensor]


def check_head(head: object, channel_dim: int | None, name: str = "head") -> None:
    if head is not None and (isinstance(head, type) or not callable(head)):
        raise TypeError(f"{name} must be a module such as nn.Flatten(), found {head!r}.")
    if head is not None and channel_dim is not None:
        raise ValueError(
            f"channel_dim applies only to the default {name}, and your {name} gets the output "
            f"unchanged. Remove channel_dim here. For a {name} from sg.heads, pass it there: "
            f"sg.heads.MLP(10, channel_dim={channel_dim})."
        )


def size_head(head: Head, output: Tensor) -> None:
    """Size `head` for `output`, if it is one of ours."""
    if isinstance(head, (PooledProjection, ConvProjection)):
        head.initialize_parameters(output)


def run_head(head: Any, output: Tensor, **mask: Any) -> Tensor:
    """Without autocast, a user's head gets the type that it can take. Ours cast after pooling."""
    is_ours = type(head).__module__.startswith("sidegrad.heads")
    casts = not is_ours and autocast_dtype(output) is None
    return head(type_for(head, output) if casts else output, **mask)  # type: ignore[no-any-return]


def run_dense_head(head: object, output: Tensor, mask: Any) -> Tensor:
    """Run a head that keeps the positions. Ours get the mask, to keep padding out of their norms.

    Any other head does not, since its parameter `mask` may be an attention mask.
    """
    if mask is not None and isinstance(head, MLP):
        return run_head(head, output, mask=mask)
    return run_head(head, output)


def split_head(head: Any) -> tuple[list[Any], Any]:
    """The layers before a head's last one, and that one, if it is no more than a linear map."""
    *trunk, last = head if _is_plain(head, nn.Sequential) else [head]
    is_linear = _is_plain(last, nn.Linear) or isinstance(last, Pointwise)
    return (trunk, last) if is_linear else ([head], None)


def _is_plain(module: object, kind: type[nn.Module]) -> bool:
    """Whether calling `module` does just what `kind` does, with no hook or feedback rule."""
    same = isinstance(module, kind) and type(module).forward is kind.forward
    return same and not is_observed(module)


class Headed(nn.Module):
    """An objective that runs a `head`, under the call's autocast."""

    follows_autocast = True
    head: Any


class PoolsFirst(Headed):
    """An objective that reads the output only through its head.

    If the head starts by pooling, the engine pools in forward, and saves only the result.
    """

    @property
    def shrink_local(self) -> Callable[[Tensor, Any], tuple[Tensor, Any]]:
        is_ours = type(self).forward.__module__.startswith("sidegrad.")  # and no subclass's
        if (
            is_ours
            and getattr(self.head, "pools_first", False)
            and not is_observed(self, self.head)
        ):
            return self._shrunk
        raise AttributeError("shrink_local")

    def _shrunk(self, output: Tensor, mask: Any) -> tuple[Tensor, Any]:
        return shrunk(output, self.head._channel_dim(output), self.head.pooled_cells(output), mask)

    def _grid(self, output: Tensor) -> tuple[int, int] | None:
        """What `shrink_local` would pool a conv's maps to. None if it reads other axes."""
        is_as_it_lies = self.arrange_local(output) is output  # type: ignore[operator]
        if not (is_as_it_lies and self.head._channel_dim(output) in (None, 1)):
            return None
        cells = self.head.pooled_cells(output)
        return cells, cells

    def _planned_head(self, output: Tensor) -> Callable[[Tensor], Tensor] | None:
        """The tensor work of the default head. None for any other."""
        return self.head.planned(output) if type(self.head) is PooledProjection else None


def through_head(head: Head, output: Tensor, mask: Any) -> tuple[Tensor, Tensor | None]:
    """Run a head that gives one row for each sample. Also returns what is valid, by sample."""
    if mask is None:
        return run_head(head, output), None
    flags = flags_of(mask).to(output.device)
    valid = flags.reshape(len(flags), 1, flags.shape[1:].numel())
    if "mask" in keywords_of(head):
        return run_head(head, output, mask=flags), valid
    if flags.shape != output.shape[:1]:
        raise TypeError(
            f"There is a mask of shape {tuple(flags.shape)}, but the head has no parameter "
            "`mask`, and would read the padding. Add mask=None to the head's forward and use it "
            "there, or use the default head. If nothing is padded, pass mask=False to attach."
        )
    return run_head(head, zeroed(output, flags.view(-1, *[1] * (output.ndim - 1)))), valid
