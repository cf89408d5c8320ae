"""Every accuracy figure of the docs: `python -m recipes --help`."""
