"""Hardware evidence of which program holds an enclave's keys.

The enclave imports `evidence` and `devices` alone, so nothing is imported here.
"""
