"""Hardware evidence of which program holds an enclave's keys.

The enclave imports only `evidence` and `devices`, so nothing is imported here.
"""
