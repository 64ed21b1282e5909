"""Pictures of a model, as matplotlib figures and as one HTML page.

The figures are made without pyplot, so they open no window. Save one with its ``savefig``.

>>> from lightning.pytorch import Trainer
>>> from sklearn.datasets import load_digits
>>> import cdl_lightning as cdl
>>> x, y = load_digits(n_class=3, return_X_y=True)
>>> module = cdl.SimCDL(cdl.DictionaryLayer(64, 12, cdl.OMP(sparsity=2)))
>>> stages = [cdl.AtomAssignment(), cdl.KSVDRefinement(n_iter=2)]
>>> trainer = Trainer(max_epochs=1, callbacks=stages, barebones=True)
>>> trainer.fit(module, cdl.VectorDataModule(x, y))
>>> figure = cdl.report.atoms_figure(module.model)
>>> figure = cdl.report.curves_figure(module.curves)
>>> figure = cdl.report.coherence_figure(module.model)
>>> figure = cdl.report.usage_figure(module.model, x, y)
>>> figure = cdl.report.confusion_figure(module.model)
>>> detector = cdl.DictionaryDetector(novelty=True, random_state=0).fit(x[:60, 20:23])
>>> figure = cdl.report.scores_figure(detector.model_)
"""

from cdl_lightning.report.figures import (
    atoms_figure,
    coherence_figure,
    confusion_figure,
    curves_figure,
    scores_figure,
    usage_figure,
)
from cdl_lightning.report.page import write_report
