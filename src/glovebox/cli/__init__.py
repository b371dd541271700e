"""The `glovebox` command: arguments in, messages out."""
