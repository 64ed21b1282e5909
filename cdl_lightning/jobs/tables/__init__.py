"""Classifying a table's rows by kernel ridge regression on prototypes."""
