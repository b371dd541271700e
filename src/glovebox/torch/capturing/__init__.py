"""`capture`: records a step once, and replays it as a loop in the enclave."""
