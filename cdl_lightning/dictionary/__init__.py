"""The layer, and the plain functions that start, assign, refine and measure its atoms."""

import lazy_loader

__getattr__, _, _ = lazy_loader.attach(__name__, {"bases", "metrics"})
