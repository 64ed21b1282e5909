# The whole pipeline on scikit-learn's handwritten digits: pretrain, assign, refine, contrast.
data:
  path: sklearn:digits
model:
  # With no `model` section these are chosen from the data too.
  n_atoms: 320
  sparsity: 5
  steps: 300
  contrast_steps: 100
