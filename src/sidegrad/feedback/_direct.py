"""The rule that projects the gradient at the network's output straight to an activation."""

from torch import Tensor

from sidegrad import _checks
from sidegrad._autograd.compiling import uncompiled
from sidegrad._randomness import xavier_uniform
from sidegrad._sizing import SIZE_FIRST, fill, has_no_size, unsized_buffer
from sidegrad.feedback._rule import Rule


class Direct(Rule):
    """Direct feedback alignment (Nøkland 2016): an activation gets e B in place of its gradient.

    e is the gradient at the model's output, and B is fixed and Xavier uniform. On a conv or linear
    layer the activation is the input, as with the other rules. On any other module it is the
    output. The first `batch_dims` axes of e and of the activation correspond, and B maps between
    the rest: pass 2 for one projection per token. B gets its size in the first call.
    """

    backward_weight: Tensor

    def __init__(self, *, batch_dims: int = 1, seed: int | None = None) -> None:
        super().__init__(seed, backward_weight=None)
        self.batch_dims = _checks.count(batch_dims, "batch_dims")

    def _projection(self, output: Tensor, activation: Tensor) -> Tensor:
        """B, as (features of `output`, features of `activation`)."""
        axes = self.batch_dims
        if output.ndim < axes or output.shape[:axes] != activation.shape[:axes]:
            raise ValueError(
                f"Expected the model's output and the activation to share their first {axes} axes, "
                f"found {tuple(output.shape)} and {tuple(activation.shape)}. Return the logits of "
                "a batch from the model, and check batch_dims."
            )
        self._check_device(activation)
        shape = (output.shape[axes:].numel(), activation.shape[axes:].numel())
        if has_no_size(self.backward_weight) or self.backward_weight.numel() == 0:
            self._draw(shape, activation)
        elif self.backward_weight.shape != shape:
            raise ValueError(
                f"Direct was sized to map {tuple(self.backward_weight.shape)} features, found "
                f"{shape}. Keep the shapes fixed, or count the varying axes in batch_dims."
            )
        return self.backward_weight

    def _rest(self, activation: Tensor) -> None:
        """Note an activation that needs no gradient, and so no matrix yet."""
        if has_no_size(self.backward_weight):
            self._draw((0, 0), activation)

    @uncompiled(SIZE_FIRST)
    def _draw(self, shape: tuple[int, int], like: Tensor) -> None:
        if not has_no_size(matrix := self.backward_weight):
            self.backward_weight = unsized_buffer(matrix.dtype, matrix.device)
        fill(self.backward_weight, xavier_uniform(shape, self._generator()), like)
