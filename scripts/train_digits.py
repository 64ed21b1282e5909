"""Pretrain, assign and refine a dictionary on scikit-learn's digits, with a plain Trainer."""

from lightning.pytorch import Trainer
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import cdl_lightning as cdl


def main() -> None:
    x, y = load_digits(return_X_y=True)
    x_train, x_test, y_train, y_test = train_test_split(x, y, stratify=y, random_state=0)

    layer = cdl.DictionaryLayer(n_features=64, n_atoms=160, coder=cdl.OMP(sparsity=5))
    stages = [cdl.AtomAssignment(), cdl.KSVDRefinement(n_iter=10), cdl.DictionaryMonitor()]
    trainer = Trainer(max_epochs=10, callbacks=stages, default_root_dir="logs", log_every_n_steps=5)
    trainer.fit(cdl.SimCDL(layer), cdl.VectorDataModule(x_train, y_train, batch_size=128))

    model = cdl.load(trainer.log_dir)
    accuracy = (model.predict(x_test) == y_test).mean()
    print(f"Test accuracy {accuracy:.1%}; the model is in {trainer.log_dir}")


if __name__ == "__main__":
    main()
