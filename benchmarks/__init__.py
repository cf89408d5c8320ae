"""Speed and memory, as ratios to peers. `run.py` runs them."""
