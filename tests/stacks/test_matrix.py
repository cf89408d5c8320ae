"""Every route, way and stack does what the table in docs/stacks.md says."""

import re
from functools import partial
from itertools import permutations, product
from pathlib import Path

import pytest
import torch

from tests.stacks import distributed_stacks, local_stacks, ranks, resuming
from tests.stacks.routes import ROUTES, WAYS, assert_same_gradients, batch, build, loss_of, site

pytestmark = pytest.mark.exhaustive
FIXES = "use_reentrant=False|fullgraph=False|return_local_loss=True|Use DistributedDataParallel"
FIXES += "|a Python float as this layer.s weight|without inplace=True|Return the logits"
ELSEWHERE = [*distributed_stacks.STACKS, resuming.NAME]


def documented():
    page = (Path(__file__).parents[2] / "docs/stacks.md").read_text()
    lines = re.search(r"^\| Stack .*?\n\n", page, re.DOTALL | re.MULTILINE)[0].splitlines()
    header, _, *rows = (line.strip("| ").split(" | ") for line in lines if line)
    return {row[0]: dict(zip(header[1:], row[1:], strict=True)) for row in rows}


def assert_as_documented(stack, route, way, run):
    cell = documented()[stack][route]
    if cell in ("both", way):
        run()
    else:
        fix = "return_local_loss=True" if cell == "returned" else FIXES
        with pytest.raises(
            (RuntimeError, ValueError), match=rf'(?s)(?=.*layer "{site(route)}").*({fix})'
        ):
            run()


def test_the_table_is_whole():
    table = documented()
    assert list(table) == [*local_stacks.STACKS, *ELSEWHERE]
    assert all(list(row) == ROUTES for row in table.values())
    assert {cell for row in table.values() for cell in row.values()} == {
        "both",
        "returned",
        "error",
    }


@pytest.mark.parametrize(("route", "other"), list(permutations(ROUTES, 2)))
def test_the_loosest_tolerance_tells_the_routes_apart(route, other):
    net, oracle = build(route)[0], build(other)[1]
    (loss_of(net, "injected", *batch(1)) + oracle(*batch(1))).backward()
    with pytest.raises(AssertionError, match="is off by"):
        assert_same_gradients(net, oracle, max(local_stacks.TOLERANCES.values()))


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "stack",
    [
        stack if stack in local_stacks.SLOW else pytest.param(stack, marks=pytest.mark.device)
        for stack in local_stacks.STACKS
    ],
)
@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_in_one_process(stack, route, way):
    assert_as_documented(stack, route, way, partial(local_stacks.STACKS[stack], route, way))


@pytest.mark.skipif(not torch.distributed.is_available(), reason="needs torch.distributed")
def test_on_two_ranks(device, subtests):
    stacks = distributed_stacks.STACKS
    jobs = {cell: partial(stacks[cell[0]], *cell[1:]) for cell in product(stacks, ROUTES, WAYS)}
    for cell, error in ranks.outcomes(jobs, device).items():
        with subtests.test(str(cell)):
            assert_as_documented(*cell, partial(ranks.reraise, error))


def test_resuming(tmp_path, device, subtests):
    for cell, (resumed, unbroken) in resuming.final_states(tmp_path, device).items():
        with subtests.test(str(cell)):
            same = partial(torch.testing.assert_close, resumed, unbroken, rtol=0, atol=0)
            assert_as_documented(resuming.NAME, *cell, same)
