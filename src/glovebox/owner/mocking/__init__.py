"""Made-up rows for a sealed table, from its public header alone."""
