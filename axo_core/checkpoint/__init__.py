"""Staging, manifest, data position and random state of a checkpoint."""

from axo_core.checkpoint.folders import newest_whole

__all__ = ["newest_whole"]
