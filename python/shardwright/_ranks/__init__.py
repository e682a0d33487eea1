"""The processes of a job: which ranks take part in a call, and the workers that a rank starts.

It may use only the base modules (`_core`, `_errors`, `_torch_internals` and their like), and
imports neither PyTorch nor mpi4py. Start with `Call` in groups.py.
"""
