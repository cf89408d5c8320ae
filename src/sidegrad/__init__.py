"""Layer-local objectives for unedited PyTorch models."""

from sidegrad import feedback, functional, objectives
from sidegrad._attach.attach import attach
from sidegrad._attach.wrapper import Attached
from sidegrad._audit.audit import audit
from sidegrad._autograd.coupling import Coupling
from sidegrad._autograd.growing import add_new_parameters
from sidegrad._autograd.messages import Message
from sidegrad._autograd.reversible import Reversible
from sidegrad._autograd.state import BackwardState
from sidegrad._autograd.tree_function import TreeFunction

__all__ = [
    "Attached",
    "BackwardState",
    "Coupling",
    "Message",
    "Reversible",
    "TreeFunction",
    "add_new_parameters",
    "attach",
    "audit",
    "feedback",
    "functional",
    "objectives",
]
