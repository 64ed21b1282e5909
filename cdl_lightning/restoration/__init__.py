"""Restoring images and 1-D signals, patch by patch."""
