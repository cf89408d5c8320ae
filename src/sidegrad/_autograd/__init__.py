"""Small tools for working with autograd graphs and the structures that hold tensors."""
