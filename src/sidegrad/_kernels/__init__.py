"""The contrastive loss: its inputs, its kernels, and the choice among them."""
