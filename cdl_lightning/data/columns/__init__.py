"""What kind each of a table's columns is, and its cells as numbers."""
