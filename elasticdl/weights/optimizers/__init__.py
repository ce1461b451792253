"""Update rules, and their compiled kernels.

An optimizer without a kernel still works: the servers then run the user's own object, more slowly.
To give one of Keras's a kernel:

1. List its options and their defaults in `_DEFAULTS`, in rules.py.
2. List its slots in `slots_of`, in snapshot/schema.py.
3. In kernels.py, give it a rule number, write its kernel, call that in `_update`, and return its
   constants from `_prepare`. If they depend on the step, list it in `_FOLLOW_STEP`.
4. Add it to `CASES` in tests/weights/optimizers/test_kernels.py, which compares it with Keras.
   Tests use Lion and Nadam as optimizers without a kernel; give them another if you add those.
5. Name it in docs/tables.md.

For one of PyTorch's, the same steps lead to `TORCH_DEFAULTS`, `_torch_slots`, torch_kernels.py,
tests/engine/torch/optimizing/test_kernels.py and docs/pytorch.md. In torch_kernels.py, list it in
`_RULES` and its new options in `_OPTIONS`; the kernel computes its own constants. There, tests use
NAdam, RAdam, Adamax and Adadelta as optimizers without a kernel.
"""
