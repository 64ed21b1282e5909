"""Compiled loops, and their plain torch twins. They know nothing of autograd.

| files | hold |
|---|---|
| ``jit``, ``threads``, ``simd``, ``strips`` | compiler settings, threads and vector registers |
| ``rowwise``, ``scoring``, ``pursuit``, ``least_squares``, ``masks`` | the pursuits' parts |
| ``panels``, ``products``, ``correlators`` | inner products of signals with all atoms |
| ``omp_*`` | OMP, whose entry points are in ``omp_cpu``, ``omp_torch`` and ``omp_triton`` |
| ``shortlist_*``, ``simultaneous_*``, ``convolution`` | the other greedy coders |
| ``lasso_*``, ``group_lasso`` | the lassos |
| ``ksvd`` | the update of the atoms |
| any other | the loops of a single job |

Three habits serve the compiler:

- A row is passed as a matrix and an index, as in ``dot(x, i, atoms, j)``, and a lone vector is a
  matrix of one row. That is what the operations of ``simd`` take.
- An index is cast to ``np.uintp`` to spare numba's test for a negative one.
- A constant argument is written ``np.intp(0)`` or ``np.bool_(True)``. For a bare literal, numba
  would compile the function that it calls once more.
"""
