"""Segment attention and its backends."""
