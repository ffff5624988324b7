"""Process groups, row sharding and the two sequence-parallel exchanges."""
