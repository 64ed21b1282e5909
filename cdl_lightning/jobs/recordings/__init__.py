"""Detecting anomalous intervals in a time series."""
