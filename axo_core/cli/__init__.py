"""The `axo` command, one file a verb."""
