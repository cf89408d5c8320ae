"""The checks and timings of `make cuda`."""
