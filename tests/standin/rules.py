"""Rules of real devices that the stand-in's operators, which are the CPU's, do not have."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class Strict(TorchDispatchMode):
    """Refuses what MPS cannot do, and what CUDA does inaccurately."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        assert name != "_adaptive_avg_pool3d", "MPS has no adaptive pooling in 3-D"
        if name == "_adaptive_avg_pool2d":
            sizes = zip(args[0].shape[-2:], args[1], strict=True)
            divides = all(n % cells == 0 for n, cells in sizes)
            assert divides or not args[0].is_mps, "MPS pools only sizes that divide"
        assert name != "_assert_async" or not args[0].is_mps, "MPS has no kernel for this"
        if name == "_adaptive_avg_pool2d_backward":
            assert args[1].shape[-1] < 6144, "CUDA has too little shared memory"
        if name == "nll_loss_forward" and args[3]:
            assert len(args[0]) < 1024, "CUDA adds these up in one thread block"
        assert not kwargs.get("non_blocking"), "MPS may read the source after it is freed"
        if name.startswith("upsample") and name.endswith("backward"):
            assert args[0].dtype.itemsize >= 4, "CUDA adds this gradient up in its own type"
        return operator(*args, **kwargs)


class LikeCudnn(TorchFunctionMode):
    """Refuses a backward through an RNN that ran in eval mode."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        is_rnn = function in (torch.rnn_tanh, torch.rnn_relu, torch.lstm, torch.gru)
        if is_rnn and not args[6] and result[0].requires_grad:
            result[0].register_hook(_refuse_backward)
        return result


def _refuse_backward(_):
    raise RuntimeError("cudnn RNN backward can only be called in training mode")
