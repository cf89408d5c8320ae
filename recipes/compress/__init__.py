"""Repair a compressed net from a few unlabelled images."""
