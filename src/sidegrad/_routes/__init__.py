"""Routes, and the evaluation of objectives along them.

A route runs a layer and returns two tensors of equal value: `output`, which the model goes on
with, and `local`, a copy for the objective. The route decides where the gradient of `local` goes.
Being a copy, `local` also survives in-place ops on `output`.
"""
