"""Clusters of unlabelled rows."""
