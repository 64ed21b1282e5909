# The pipeline on scikit-learn's handwritten digits: pretrain, assign and refine.
# A setting that is left out is chosen from the data.
data:
  path: sklearn:digits
  preprocessing: {unit: true}
  val_fraction: 0.1
model:
  n_atoms: 160
  sparsity: 5
  temperature: 0.5
  positives: views
  reconstruction: 0
  steps: 120
  refine_iter: 10
  contrast_steps: 0
