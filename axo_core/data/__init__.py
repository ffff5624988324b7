"""From files to batches: sources, record shapes, labels, collators and loaders."""
