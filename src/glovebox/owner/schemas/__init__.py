"""Declared schemas, in the form of a Frictionless Table Schema: reading, applying and drafting.

Under a schema, a cell's sealed value follows from that cell and the schema, and a column's public
description from the schema alone. Cells may make `seal` refuse a table, since only the owner sees
that. They must never change how another cell is read.
"""
