"""The host's side: the connection to an enclave, and the values that it holds there."""
