"""Coders: small objects that map (signals, atoms, mask) to codes."""

from cdl_lightning.coders.base import Coder, code_with
from cdl_lightning.coders.description import BUILT_IN, describe_coder, sparsity_of
from cdl_lightning.coders.lasso import BasisPursuit, ConvergenceWarning, Lasso
from cdl_lightning.coders.omp import OMP, MatchingPursuit
from cdl_lightning.coders.shortlist import ShortlistOMP
