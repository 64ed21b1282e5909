"""Coders: small objects that map (signals, atoms, mask) to codes."""

from cdl_lightning.coders.base import Coder, code_with, coder_for_atoms, penalties_of
from cdl_lightning.coders.description import BUILT_IN, describe_coder, sparsity_of
from cdl_lightning.coders.group_lasso import GroupLasso
from cdl_lightning.coders.lasso import BasisPursuit, ConvergenceWarning, Lasso
from cdl_lightning.coders.omp import OMP, MatchingPursuit, is_plain_omp
from cdl_lightning.coders.shortlist import ShortlistOMP
from cdl_lightning.coders.simultaneous import SimultaneousOMP
from cdl_lightning.coders.threshold import Threshold
