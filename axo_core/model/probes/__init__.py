"""Tiny forward passes that find out what a model can do."""
