"""Classifying rows: model selection, sparse representation classifiers and pseudo-labels."""
