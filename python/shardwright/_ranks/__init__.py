"""The processes of a job: which ranks take part in a call, and the workers that a rank starts.

It may use only the base modules (`_core`, `_errors`, `_optional`, `_reports` and `_types`), and
imports neither PyTorch nor mpi4py. Start with `Call` in groups.py.
"""
