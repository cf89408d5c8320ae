"""One call of the wrapper: its sites, their runs and terms, and how the gradients are delivered."""
