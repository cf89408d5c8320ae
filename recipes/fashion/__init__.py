"""Small nets on Fashion-MNIST, each on the schedule of its figure."""
