"""Ties to other libraries. Each module needs that library, and is imported by its own name."""
