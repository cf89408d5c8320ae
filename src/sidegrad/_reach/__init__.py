"""Where `h` goes.

A route replaces a layer's forward, and gives two tensors of equal value: `output`, which the model
goes on with, and `local`, which is for the objective. It decides where the gradient of `local`
goes.
"""
