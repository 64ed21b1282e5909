"""An index of rows in a few bytes each, and its exact scan."""
