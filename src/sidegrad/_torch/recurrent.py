"""cuDNN has no backward of an RNN that ran in eval mode."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from torch import nn

_FORWARDS = nn.RNN.forward, nn.LSTM.forward, nn.GRU.forward


def stock_rnns(modules: Iterable[nn.Module]) -> list[nn.RNNBase]:
    return [m for m in modules if isinstance(m, nn.RNNBase) and type(m).forward in _FORWARDS]


@contextmanager
def differentiable(rnns: Sequence[nn.RNNBase]) -> Iterator[None]:
    """Train mode with no dropout computes the same as eval mode."""
    with ExitStack() as undo:
        for rnn in rnns:
            if not rnn.training and not next(rnn.parameters()).is_cpu:
                undo.callback(vars(rnn).update, training=False, dropout=rnn.dropout)
                rnn.training, rnn.dropout = True, 0.0
        yield
