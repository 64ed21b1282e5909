"""Detecting anomalous rows."""
