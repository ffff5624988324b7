"""Whatever is put on a model: hooks, the attention function and the fused head."""
