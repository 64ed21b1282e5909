"""Classifying sequences and sounds by the pooled codes of their windows."""
