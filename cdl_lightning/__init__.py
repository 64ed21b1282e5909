"""Contrastive dictionary learning on PyTorch Lightning.

Names are imported on first use, so that ``cdl --help`` and ``cdl predict`` start quickly.
"""

import lazy_loader

__version__ = "0.4.0"
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
