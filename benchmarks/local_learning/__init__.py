"""Isolated blocks, feedback rules and reversible layers."""
