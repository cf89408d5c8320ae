"""timm's optimizer factory asks a model for patterns of its parameters' names.

In the wrapper those names start with `model.`. The heads match no pattern, and so join the last
group.
"""

import re
from collections.abc import Callable
from typing import Any


def _no_weight_decay(names: Any) -> set[str]:
    return {f"model.{name}" for name in names}


def _group_matcher(matcher: Any) -> Any:
    if isinstance(matcher, dict):
        return {group: _group_matcher(each) for group, each in matcher.items()}
    if isinstance(matcher, list | tuple):
        return [(_group_matcher(pattern), order) for pattern, order in matcher]
    if callable(matcher):
        return lambda n: (
            matcher(n.removeprefix("model.")) if n.startswith("model.") else float("inf")
        )
    if matcher is None:
        return None
    return r"model\.(?:" + re.sub(r"(?<![\[\\])\^", "", matcher) + ")"  # without its anchors


RENAMING: dict[str, Callable[[Any], Any]] = {
    "no_weight_decay": _no_weight_decay,
    "group_matcher": _group_matcher,
}
