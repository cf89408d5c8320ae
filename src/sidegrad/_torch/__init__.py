"""What the rest needs of torch: graphs, extra passes, trees, precision and lazy parameters."""
