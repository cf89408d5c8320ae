"""Layer-local objectives for unedited PyTorch models."""

from sidegrad import distributed, feedback, functional, heads, objectives, targets
from sidegrad._api.attach import attach
from sidegrad._api.in_place import remove
from sidegrad._api.splitting import split
from sidegrad._api.wrapper import Attached
from sidegrad._audit.audit import audit
from sidegrad._engine.scale import ModelLoss
from sidegrad._engine.share import Share
from sidegrad._engine.views import Views
from sidegrad._isolation.options import Isolated
from sidegrad._toolkit.coupling import Coupling
from sidegrad._toolkit.growing import add_new_parameters
from sidegrad._toolkit.messages import Message
from sidegrad._toolkit.reversible import Reversible
from sidegrad._toolkit.state import BackwardState
from sidegrad._toolkit.tree_function import TreeFunction

__all__ = [
    "Attached",
    "BackwardState",
    "Coupling",
    "Isolated",
    "Message",
    "ModelLoss",
    "Reversible",
    "Share",
    "TreeFunction",
    "Views",
    "add_new_parameters",
    "attach",
    "audit",
    "distributed",
    "feedback",
    "functional",
    "heads",
    "objectives",
    "remove",
    "split",
    "targets",
]
