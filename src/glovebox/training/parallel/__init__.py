"""Data-parallel steps: each member of a pool takes a shard of every batch."""
