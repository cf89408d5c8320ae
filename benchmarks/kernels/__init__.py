"""The contrastive kernels."""
