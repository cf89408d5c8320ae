"""`attach`, the wrapper that it returns, and how that intercepts the selected modules."""
