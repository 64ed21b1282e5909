"""Recordings: their samples on an even grid of time, and their windows as rows."""
