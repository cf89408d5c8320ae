"""Who reaches which parameter, and how strongly."""
