"""Say in an error what a traceback from backward does not show."""

from torch import Tensor


def describe(value: object) -> str:
    if isinstance(value, Tensor):
        return "a nested tensor" if value.is_nested else f"{tuple(value.shape)} {value.dtype}"
    if isinstance(value, list | tuple | dict):
        return f"a {type(value).__name__} of {len(value)}"
    return "None" if value is None else f"a {type(value).__name__}"


def add_context(error: Exception, context: str) -> None:
    """Extend the error's message, and keep its type and traceback."""
    if error.args == (str(error),):
        error.args = (f"{error}\n{context}",)
    else:
        error.add_note(context)
