"""Pictures of a model, as matplotlib figures and as one HTML page."""

from cdl_lightning.report.figures import (
    atoms_figure,
    coherence_figure,
    confusion_figure,
    curves_figure,
    scores_figure,
    usage_figure,
)
from cdl_lightning.report.page import write_report
