"""Images in the data: their files, their place in a turn, and their tokens."""
