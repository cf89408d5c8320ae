from collections import Counter

import pytest

from sidegrad._layout import WithAxes
from tests.defaults.invariants import check


@pytest.mark.parametrize("first", [0, 150])
def test_the_gradient_does_not_change_with_the_form_of_a_job(first):
    assert Counter(map(check, range(first, first + 150)))["same"] >= 140


def test_a_guessed_axis_is_caught(monkeypatch):
    monkeypatch.setattr(WithAxes, "_found", lambda *_: 1)
    with pytest.raises(AssertionError, match=r"layout|tokens"):
        [check(seed) for seed in range(100)]
