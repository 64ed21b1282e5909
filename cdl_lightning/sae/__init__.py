"""Exporting a dictionary to SAELens."""
