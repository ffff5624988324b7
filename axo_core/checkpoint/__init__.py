"""Staging, manifest, data position and random state of a checkpoint."""
