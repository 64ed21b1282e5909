"""The kinds of a table's columns, and their cells as numbers."""
