"""Selecting modules, the wrapper, and the record of one call."""
