# The defaults of the SimCDL authors' code, on scikit-learn's digits. Ten SGD steps leave the atoms
# almost where they began, so K-SVD does the work; docs/method.md has the measurements.
data:
  path: sklearn:digits
  batch_size: 16
  preprocessing:
    unit: true
  augment:
    - class_path: cdl_lightning.Rotation
      init_args: {degrees: 2}
    - class_path: cdl_lightning.Cutout
      init_args: {share: 0.2}
    - class_path: cdl_lightning.Noise
      init_args: {level: 0.2}
    - class_path: cdl_lightning.Blur
      init_args: {sigma: 0.5}
model:
  n_atoms: 400 # 40 a class
  sparsity: 5
  pretrain_sparsity: 40 # The paper's rule: the number of atoms for each class.
  start: random
  steps: 10
  temperature: 0.5
  positives: views
  reconstruction: 0
  optimizer: sgd
  learning_rate: 0.001
  schedule: constant
  refine_iter: 10
  contrast_steps: 0
