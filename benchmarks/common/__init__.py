"""What the benchmarks share: timing, memory, and hooks as a peer."""
