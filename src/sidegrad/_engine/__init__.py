"""One call of the wrapper, and how its local gradients reach the parameters.

A site is a selected module, and a run is one call of that module. A step is one call of the
wrapper. As in the docs, `g` is the task's gradient at a module's output, and `h` the local one.
"""
