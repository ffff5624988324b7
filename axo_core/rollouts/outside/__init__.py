"""Samplers other than the model itself, and the check that they have its weights."""
