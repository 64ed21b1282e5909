"""``python -m cdl_lightning``, which is the same as the ``cdl`` command."""

from cdl_lightning.cli.main import program

if __name__ == "__main__":
    program()
