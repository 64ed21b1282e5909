"""The pipeline's Lightning callbacks, each in a file of its name."""
