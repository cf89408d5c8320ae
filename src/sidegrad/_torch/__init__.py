"""What the rest needs of torch: graphs, extra passes, trees, precision and late sizes."""
