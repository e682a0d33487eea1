"""PyTorch's optimizers and their learning-rate schedulers.

It may use `_tensors`, `_values` and `_models`. Start with recognition.py, the one place that says
what an optimizer is. named.py gives its state the parameters' names, with the help of
partitioned.py and subclass_state.py. Only those three import PyTorch. schedules.py and splitting.py
change an optimizer together with its schedulers.
"""
