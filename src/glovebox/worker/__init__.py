"""The untrusted server that multiplies shares for enclaves. It never holds a key or a secret."""
