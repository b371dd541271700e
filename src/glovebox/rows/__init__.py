"""The out-of-core engine: row-wise expressions, windows, shuffles and aggregates."""
