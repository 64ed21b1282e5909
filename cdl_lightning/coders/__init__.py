"""Coders: small objects that map (signals, atoms, mask) to codes."""

from cdl_lightning.coders.base import Coder, code_with
from cdl_lightning.coders.lasso import BasisPursuit, ConvergenceWarning, Lasso
from cdl_lightning.coders.omp import OMP, MatchingPursuit
from cdl_lightning.coders.shortlist import ShortlistOMP

# The coders whose settings a model file can hold.
BUILT_IN: tuple[type, ...] = (OMP, ShortlistOMP, MatchingPursuit, Lasso, BasisPursuit)
