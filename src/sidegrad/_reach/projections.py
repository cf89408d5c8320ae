"""Give a backward weight to the linear maps inside torch's attention, and to transposed ones."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from sidegrad._reach import conv_linear
from sidegrad._reach.conv_linear import BackwardWeight, Wiring
from sidegrad.integrations._transformers import is_transposed_linear


def projection_route(module: nn.Module) -> Callable[..., Any] | None:
    """What stands in for `module`'s forward, given its backward weight; None for other modules."""
    forward = type(module).forward
    if forward is nn.MultiheadAttention.forward:
        return _attention
    return _transposed if is_transposed_linear(module) else None


def projection_weight(module: Any) -> Tensor:
    """The weight that the module's rule is about."""
    if not isinstance(module, nn.MultiheadAttention):
        return module.weight  # type: ignore[no-any-return]
    if module.in_proj_weight is not None:
        return module.in_proj_weight
    return torch.cat([module.q_proj_weight, module.k_proj_weight, module.v_proj_weight], 1)


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None, matrix: Tensor | None) -> Tensor:
    wiring = Wiring(False, lambda weight: weight if matrix is None else matrix)
    return conv_linear.linear(wiring, input, weight, bias)[0]


def _transposed(layer: Any, backward_weight: BackwardWeight, x: Tensor) -> Tensor:
    matrix = backward_weight(weight := layer.weight)
    return _linear(x, weight.T, layer.bias, None if matrix is weight else matrix.T)


def _attention(
    layer: Any,
    backward_weight: BackwardWeight | None,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """Apply the projections here, and call torch's attention with identity weights.

    That leaves all other options to torch.
    """
    weight = projection_weight(layer)
    matrix = weight if backward_weight is None else backward_weight(weight)

    def thirds(whole: Tensor) -> Any:
        if layer.in_proj_weight is not None:
            return whole.chunk(3)
        return whole.split([layer.embed_dim, layer.kdim, layer.vdim], 1)

    biases = [None] * 3 if layer.in_proj_bias is None else layer.in_proj_bias.chunk(3)
    matrices = [None] * 3 if matrix is weight else thirds(matrix)
    parts = list(map(_linear, (query, key, value), thirds(weight), biases, matrices))
    swaps = layer.batch_first and query.ndim == 3
    q, k, v = (part.transpose(0, 1) if swaps else part for part in parts)
    eye = torch.eye(layer.embed_dim, dtype=q.dtype, device=q.device)
    mixed, weights = F.multi_head_attention_forward(
        *(q, k, v, layer.embed_dim, layer.num_heads, None, None, layer.bias_k, layer.bias_v),
        *(layer.add_zero_attn, layer.dropout, eye, None, layer.training, key_padding_mask),
        *(need_weights, attn_mask, True, eye, eye, eye),
        average_attn_weights=average_attn_weights,
        is_causal=is_causal,
    )
    output = layer.out_proj(mixed)  # as a module, so that its own rule applies
    return output.transpose(0, 1) if swaps else output, weights
