"""Callbacks that show and record what a run is doing."""
