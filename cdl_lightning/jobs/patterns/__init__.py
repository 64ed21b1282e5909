"""Repeated patterns in recordings: convolutional dictionary learning."""
