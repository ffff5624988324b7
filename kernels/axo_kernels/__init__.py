"""Fused linear log-probabilities."""
