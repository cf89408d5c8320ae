"""Published results on CIFAR-10, each with its authors' net and schedule."""
