"""Running a scorer on the owner's machine. Only `running` imports any of the enclave's code."""
