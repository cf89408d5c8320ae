"""Isolated blocks: finding them in the graph, and differentiating them during forward."""
