"""Segment attention and its back ends."""
