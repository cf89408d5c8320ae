"""Text for people: tables, and what a traceback from backward does not show."""

from collections.abc import Iterable, Sequence
from difflib import get_close_matches

from torch import Tensor

RETURN_IT = "Call net(..., return_local_loss=True), and add the returned loss to yours."
OTHER_WAY = "Or call net(..., return_local_loss=True), and add the returned loss to yours."


def label(name: str) -> str:
    """How errors refer to the module called `name`."""
    return f'layer "{name}"' if name else "the model itself"


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "a nested tensor" if value.is_nested else f"{tuple(value.shape)} {value.dtype}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def nearest(name: str, names: Iterable[str]) -> str:
    """The three of `names` that are most like `name`, in quotes."""
    names = list(names)
    found = get_close_matches(name, [each for each in names if each], n=3, cutoff=0)
    return ", ".join(f'"{each}"' for each in found or names) or "none"


def add_context(error: Exception, context: str) -> None:
    """Extend the error's message, and keep its type and traceback."""
    if error.args == (str(error),):
        error.args = (f"{error}\n{context}",)
    else:
        error.add_note(context)


def table(rows: Sequence[Sequence[str]]) -> str:
    """Indented lines with aligned columns."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
