"""A trained model, its heads and its file."""
