"""Draws tokens from a model, with each shared prefix computed and held once."""
