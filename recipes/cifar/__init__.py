"""The laboratory: local learning and added losses on CIFAR. Add a method in `methods.py`."""
