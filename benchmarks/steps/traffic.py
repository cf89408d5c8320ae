"""The bytes that an eager step of ResNet-18 moves and holds, under bfloat16 autocast.

SupCon is on every conv. They are counted on the stand-in device, operator by operator:

    python -m tests.standin benchmarks/steps/traffic.py --device gpu
"""

import copy
import weakref

import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import sidegrad as sg
from benchmarks.common import measuring
from benchmarks.common.hooks import Hooked
from benchmarks.steps import compiled, resnet

FREE = ("empty", "new_empty", "_unsafe_view", "detach")  # as are all views
aten = torch.ops.aten


def read_by(operator, args):
    """What the kernels of an operator read, which may be less or more than its arguments."""
    if operator is aten.convolution_backward.default:  # a kernel for each gradient
        (grad, x, weight), wanted = args[:3], args[-1]
        return [
            t for own, w in zip(([weight], [x], []), wanted, strict=True) if w for t in (grad, *own)
        ]
    if operator.__name__.startswith(("new_", "zeros_like", "ones_like", "full_like")):
        return ()  # they take only the type, or the shape
    return args[:1] if operator is aten._adaptive_avg_pool2d_backward.default else args


class Traffic(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.moved = self.held = self.peak = 0
        self.known = weakref.WeakSet()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.known.update(t.untyped_storage() for t in self._on_device(args))
        for storage in {t.untyped_storage() for t in self._on_device(result)}:
            if storage not in self.known:
                self.known.add(storage)
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())
        if not operator.is_view and not operator.__name__.startswith(FREE):
            tensors = self._on_device((read_by(operator, args), result))
            self.moved += sum(min(t.nbytes, t.untyped_storage().nbytes()) for t in tensors)
        return result

    def _hold(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)

    def _on_device(self, tree):
        return [t for t in tree_leaves(tree) if isinstance(t, torch.Tensor) and not t.is_cpu]


def counted(module, loss_of, x, y):
    with Traffic() as traffic:
        with torch.autocast(x.device.type, torch.bfloat16):
            loss = loss_of(module, x, y)
        loss.backward()
    return traffic.moved / 1e6, traffic.peak / 1e6


def main():
    args = measuring.flags(__doc__, rounds=1)
    with args.device:
        model, x, y = resnet.resnet18(), torch.randn(64, 3, 32, 32), torch.randint(10, (64,))
    results = {}
    for reach in ("upstream", "layer"):
        net = sg.attach(copy.deepcopy(model), {nn.Conv2d: sg.objectives.SupCon()}, reach=reach)
        net.initialize(x, local_target=y)
        if not results:
            results["hooks"] = counted(Hooked(net), compiled.hooked_loss, x, y)
        results[f'`"{reach}"`'] = counted(net, compiled.injected_loss, x, y)
    measuring.print_head(["Step", "Read and written (MB)", "Ratio", "Peak (MB)", "Ratio"])
    for name, figures in results.items():
        pairs = zip(figures, results["hooks"], strict=True)
        measuring.print_row([name, *(s for a, b in pairs for s in (f"{a:,.0f}", f"{a / b:.2f}"))])


if __name__ == "__main__":
    main()
