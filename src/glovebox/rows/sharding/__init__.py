"""Passes over rows on a pool: each member takes shards of the rows, and reads only their blocks."""
