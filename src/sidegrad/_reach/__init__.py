"""Where `h` goes.

Each way to run a layer here gives two tensors of equal value: `output`, which the model goes on
with, and `local`, which is for the objective. It decides where the gradient of `local` goes.
"""
