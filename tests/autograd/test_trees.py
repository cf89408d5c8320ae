from collections import OrderedDict, UserDict, defaultdict, deque
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from sidegrad._torch import trees


class Attributed(dict):
    """Keeps each item as an attribute too, as the outputs of transformers do."""

    def __init__(self, **items):
        super().__init__(items)
        vars(self).update(items)


@pytest.mark.parametrize(
    "pack",
    [
        lambda x: [1, (x,)],
        lambda x: deque([x], maxlen=2),
        lambda x: OrderedDict(a=x),
        lambda x: defaultdict(list, a=x),
        lambda x: UserDict(a=x),
        lambda x: Attributed(a=x),
    ],
)
def test_mapping_builds_a_new_tree_of_the_same_type(pack):
    tree = pack(torch.tensor(1))
    mapped = trees.map_tensors(lambda x: x + 1, tree)
    assert type(mapped) is type(tree)
    assert {t.item() for t in trees.tensors(mapped)} == {2}
    assert {t.item() for t in trees.tensors(tree)} == {1}


def test_untouched_parts_keep_their_identity_and_modules_are_not_entered():
    tree = [torch.ones(1), {"a": [1]}, nn.Linear(1, 1)]
    mapped = trees.map_tensors(torch.clone, tree)
    assert [new is old for new, old in zip(mapped, tree, strict=True)] == [False, True, True]
    assert len(trees.tensors(tree)) == 1


def test_cycles_end():
    node = SimpleNamespace(x=torch.tensor(1))
    node.me = node
    assert len(trees.tensors(node)) == 1
    assert trees.map_tensors(lambda x: x + 1, node).x == 2
