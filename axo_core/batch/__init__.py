"""From examples to batches: collators, loaders, streams and prefix sharing."""
