"""The laboratory: local learning and added losses on CIFAR."""
