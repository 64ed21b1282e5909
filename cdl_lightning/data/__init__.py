"""Rows, labels and their schema, and how rows are split and preprocessed."""
