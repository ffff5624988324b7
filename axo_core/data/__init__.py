"""From records to examples: record shapes, tokens and labels, the length limit and the cache."""
