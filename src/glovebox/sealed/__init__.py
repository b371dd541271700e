"""The file formats of docs/formats.md. Only `files` and `temp_files` do I/O.

The enclave loads `arrays`, `checkpoint`, `fields`, `grant`, `header`, `keys`, `records` and
`table`. The other modules are the owner's or the host's, so nothing is imported here.
"""
