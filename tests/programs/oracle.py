"""The right gradients of a program, in plain float64 autograd. Nothing here imports sidegrad."""

from collections import Counter

import torch
from torch import nn
from torch.func import functional_call

from tests.programs.drawing import AFFINE, Composite, Gain, Joining


class Oracle:
    """`matrices` holds each rule's B. The program must be one that nothing is attached to."""

    def __init__(self, program, matrices):
        self.program, self.matrices = program, matrices
        self.names = {module: name for name, module in program.modules.items()}
        self.memories = {o.memory for o in program.objectives.values()} - {None}
        self.grads, self.losses, self.bypasses = Counter(), {}, False

    def step(self):
        """Each run with reach="layer" gets a forward of its own. All other losses share one."""
        p = self.program
        everything = [*p.inputs, *self._parameters_of(p.model), *self._heads(p.objectives)]
        total, runs = self._forwards()
        for index, (call, name, loss) in enumerate(runs):
            if call == p.calls - 1 or p.has_views:
                self.losses[name] = self.losses.get(name, 0) + loss.detach()
            if p.reaches[name] != "layer":
                total = total + p.weights[name] * loss.to(total.device)
            else:
                own = [*self._parameters_of(p.modules[name]), *self._heads([name])]
                self._add(p.weights[name] * self._forwards(alone=index)[1][index][2], own)
        self._add(total, everything)

    def _parameters_of(self, module):
        inside = [self.names[part] for part in module.modules() if part in self.names]
        return [*module.parameters(), *(self.matrices[n] for n in inside if n in self.matrices)]

    def _heads(self, names):
        return [p for name in names for p in self.program.objectives[name].parameters()]

    def _add(self, loss, tensors):
        tensors = [tensor for tensor in tensors if tensor.requires_grad]
        if loss.requires_grad and tensors:
            grads = torch.autograd.grad(loss, tensors, materialize_grads=True, retain_graph=True)
            for tensor, grad in zip(tensors, grads, strict=True):
                self.grads[tensor] += grad * self.program.scale * self.program.backwards

    def _forwards(self, alone=None):
        """The task's loss, and each run's loss. The run numbered `alone` gets a detached input."""
        if alone is None:
            self.starts = {}  # for each run, the number of the module call that it began with
        p, total, runs, self.seen = self.program, 0, [], []
        self.detached, self.begun = self.starts.get(alone), 0
        p.reseed()
        for memory in self.memories:
            memory.value = torch.zeros_like(memory.value)
        for call, x in enumerate(p.inputs):
            self.diverted, self.spent = [], set()
            output = self._call(p.model, x.clone(), False)
            for activation, matrix in self.diverted:  # a term of value zero carries e B
                zero = (activation - activation.detach()).flatten(1) @ matrix.T
                output = output + zero.view(output.shape).to(output.device)
            total = total + p.task(output)
            self._note_bypass(total)
            if p.has_views and call < p.calls - 1:
                continue
            for i, (name, start, _) in enumerate(self.seen):
                self.starts.setdefault(len(runs), start)
                runs.append((call, name, self._loss(i, p.target(call))))
            self.seen = []
        return total, runs

    def _loss(self, index, target):
        """A run's loss. Of a joined one it is the part whose gradient passes through that run."""
        name, _, local = self.seen[index]
        if not isinstance(objective := self.program.objectives[name], Joining):
            return objective(local, target)
        outputs = {i: output for i, (other, _, output) in enumerate(self.seen) if other == name}

        def through(live):
            given = [(t if i == live else t.detach()).clone() for i, t in outputs.items()]
            return objective(given, target)

        return through(index) - (0 if index == max(outputs) else through(None))

    def _call(self, module, x, checkpointed):
        p, name = self.program, self.names[module]
        start = self.begun = self.begun + 1
        rule, x = p.rules.get(name), x.clone() if checkpointed else x
        if rule == "Direct" and isinstance(module, AFFINE):
            x = self._divert(name, x)
        output = self._output(module, name, x.detach() if start == self.detached else x)
        if p.weights.get(name):
            self.seen.append((name, start, output.clone()))
            self._note_bypass(output)
        if p.reaches.get(name) == "isolated":
            self._note_bypass(output)
            self.spent |= _nodes_behind(output)
            return output.detach()
        is_direct = rule == "Direct" and not isinstance(module, AFFINE)
        return self._divert(name, output) if is_direct else output

    def _output(self, module, name, x):
        if isinstance(module, Composite):
            return module(x, self._call)
        if isinstance(module, Gain):
            return x.sin() * module.weight
        if isinstance(module, nn.GroupNorm):
            return module(x.contiguous())
        if self.program.rules.get(name, "Direct") == "Direct":
            return module(x)
        matrix = self.matrices[name]
        weight = module.weight + (matrix - matrix.detach())
        back = {"weight": matrix.detach(), "bias": None}
        forward = functional_call(module, {"weight": weight}, x.detach())
        return forward + functional_call(module, back, x - x.detach())

    def _divert(self, name, activation):
        if activation.requires_grad and self.matrices[name].numel():
            self.diverted.append((activation.clone(), self.matrices[name]))
        return activation.detach()

    def _note_bypass(self, tensor):
        self.bypasses |= bool(self.spent and self.spent & _nodes_behind(tensor))


def _nodes_behind(tensor):
    found, stack = set(), [tensor.grad_fn]
    while stack:
        if (node := stack.pop()) is not None and node not in found and node.next_functions:
            found.add(node)
            stack.extend(before for before, _ in node.next_functions)
    return found
