"""What a host does in a session. Importing a module registers its moves."""

from leaks.moves import files, lines, measurements, private, products, seldom, values

__all__ = ["files", "lines", "measurements", "private", "products", "seldom", "values"]
