"""PyTorch's modules: getting their state dicts, and loading them through their own loaders.

It may use `_tensors` and `_values`. Its modules import PyTorch, so the layers above import them
only once they have met a model. For a load, start with loader.py; pacing.py then says when the
bytes must have arrived. For a save, start with state_dicts.py.
"""
