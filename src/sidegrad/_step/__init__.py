"""One call of the wrapper: its stages, its terms, and how their gradients are delivered."""
