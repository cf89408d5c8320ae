"""Whole training steps with added losses."""
