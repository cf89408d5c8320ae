"""Each built-in objective, beside its formula by hand."""
