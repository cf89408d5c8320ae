"""Checks of the numbers and choices that users pass."""

import math
from collections.abc import Sequence
from numbers import Integral, Real

from torch import Tensor


def finite(value: object, what: str) -> float:
    """Return `value` as a float. Tensors are refused, since reading one is a host sync."""
    if isinstance(value, Tensor):
        raise TypeError(f"{what} must be a Python float, found a tensor. Pass float(value).")
    if not isinstance(value, (int, float, Real)):
        raise TypeError(f"{what} must be a number, found {value!r}.")
    number = float(value)
    if not -math.inf < number < math.inf:
        raise ValueError(f"{what} must be a finite number, found {value}.")
    return number


def positive(value: object, what: str) -> float:
    number = finite(value, what)
    if number <= 0:
        raise ValueError(f"{what} must be above zero, found {value}.")
    return number


def fraction(value: object, what: str) -> float:
    number = finite(value, what)
    if not 0 <= number <= 1:
        raise ValueError(f"{what} must lie within [0, 1], found {value}.")
    return number


def count(value: object, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, Integral)) or int(value) < least:
        kind = "a positive integer" if least == 1 else f"an integer of at least {least}"
        raise ValueError(f"{what} must be {kind}, found {value!r}.")
    return int(value)


def one_of(value: object, choices: Sequence[str], what: str) -> str:
    if not isinstance(value, str) or value not in choices:
        listed = " or ".join(f'"{choice}"' for choice in choices)
        raise ValueError(f"{what} must be {listed}, found {value!r}.")
    return value
