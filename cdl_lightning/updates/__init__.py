"""Dictionary updates, as plain functions that need no Trainer."""
