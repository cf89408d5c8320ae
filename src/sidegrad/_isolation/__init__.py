"""Isolated blocks: finding them in the autograd graph, and differentiating them during forward.

A cut detaches an isolated module's output. Its block is the graph between it and earlier cuts.
"""
