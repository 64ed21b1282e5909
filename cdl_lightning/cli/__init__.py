"""The ``cdl`` command."""
