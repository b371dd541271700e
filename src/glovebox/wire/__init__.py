"""Messages between processes: their bytes, and the encrypted connection that carries them."""
