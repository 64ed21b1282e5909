"""Coders: small objects that map (signals, atoms, mask) to codes."""

from cdl_lightning.coders.base import Coder, code_with
from cdl_lightning.coders.lasso import BasisPursuit, ConvergenceWarning, Lasso
from cdl_lightning.coders.omp import OMP, MatchingPursuit

# The coders whose settings a model file can hold.
BUILT_IN: tuple[type, ...] = (OMP, MatchingPursuit, Lasso, BasisPursuit)
