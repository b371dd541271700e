"""Many enclaves as one, apart from Ray: the lead's connection, shared tables and split budgets."""
