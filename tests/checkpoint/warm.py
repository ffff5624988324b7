"""What the parent of the forked jobs imports."""

import gc

import tests.checkpoint.runs
import tests.tiny

tests.tiny.tiny_model()
gc.freeze()  # The Trainer collects garbage as it starts; in a fork that would copy every page.
