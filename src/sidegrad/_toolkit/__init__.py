"""Tools for custom backward passes. They work with or without `attach`."""
