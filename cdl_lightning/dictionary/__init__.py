"""The layer, and the plain functions that start, assign, refine and measure its atoms."""
