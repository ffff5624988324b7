"""Samples completions from a model, and scores them for online RL."""
