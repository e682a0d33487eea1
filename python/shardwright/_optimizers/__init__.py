"""PyTorch's optimizers and their learning-rate schedulers.

It may use `_tensors`, `_values` and `_models`. Start with recognition.py, the one place that says
what an optimizer is. Only named.py imports PyTorch.
"""
