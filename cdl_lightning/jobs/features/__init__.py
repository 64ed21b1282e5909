"""Dictionaries without labels: sparse features, and reconstruction."""
