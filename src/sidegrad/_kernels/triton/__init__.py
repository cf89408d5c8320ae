"""The kernels for GPUs. Only `gpu.py` imports them, and only once they are needed."""
