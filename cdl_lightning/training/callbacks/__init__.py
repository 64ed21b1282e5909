"""Callbacks that keep a fit's state and files, and that measure and show it."""
