"""From a step's batches to its loss: the engine, and the models that it reads beside the trained one."""
