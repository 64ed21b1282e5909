"""Compiled loops. They choose supports and update atoms; they know nothing of autograd."""
