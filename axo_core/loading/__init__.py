"""Loads a model, its tokenizer and its adapters, from options."""
