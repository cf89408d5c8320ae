"""All that `torch.compile` needs. The eager engine does not import this package.

An entry point is either traced whole, as a part of its caller's graph, or it runs eagerly. Then it
pauses the compiler, and hands it only the user's own code.
"""

from sidegrad._compiled import substitutes  # noqa: F401  # importing it registers them
