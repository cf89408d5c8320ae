"""Rules of real devices that the stand-in's operators, which are the CPU's, do not have."""

from torch.utils._python_dispatch import TorchDispatchMode


class Strict(TorchDispatchMode):
    """Refuses what MPS cannot do, and what CUDA does inaccurately."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        name, kwargs = operator.overloadpacket.__name__, kwargs or {}
        assert name != "_adaptive_avg_pool3d", "MPS has no adaptive pooling in 3-D"
        if name == "_adaptive_avg_pool2d":
            sizes = zip(args[0].shape[-2:], args[1], strict=True)
            assert all(n % cells == 0 for n, cells in sizes), "MPS pools only sizes that divide"
        assert not kwargs.get("non_blocking"), "MPS may read the source after it is freed"
        if name.startswith("upsample") and name.endswith("backward"):
            assert args[0].dtype.itemsize >= 4, "CUDA adds this gradient up in its own type"
        return operator(*args, **kwargs)
