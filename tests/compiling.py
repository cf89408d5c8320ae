"""A compiler that tells what reached it."""

import torch
import torch._inductor.config
from torch import nn

QUICK_TO_BUILD = {"cpp.vec_isa_ok": False, "compile_threads": 1}


class Counting:
    """A backend that counts its graphs, and notes the tensors that each run of one is given."""

    def __init__(self, backend="aot_eager"):
        torch.compiler.reset()
        self.backend, self.graphs, self.runs = torch._dynamo.lookup_backend(backend), 0, []

    def __call__(self, graph, inputs):
        self.graphs += 1
        with torch._inductor.config.patch(QUICK_TO_BUILD):
            compiled = self.backend(graph, inputs)

        def run(*args):
            self.runs.append(set(map(id, args)))
            return compiled(*args)

        return run

    def missed(self, model):
        """The conv and linear layers that have run in no graph."""
        layers = [(n, m) for n, m in model.named_modules() if isinstance(m, nn.Conv2d | nn.Linear)]
        return [name for name, layer in layers if not self.together(layer.weight)]

    def together(self, *tensors):
        return any(set(map(id, tensors)) <= run for run in self.runs)
