"""Rows, labels and their schema; reading, splitting and preprocessing them."""
