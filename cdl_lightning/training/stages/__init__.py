"""The work that follows pretraining."""
