"""Python's values other than tensors, in the forms in which a checkpoint holds them.

It knows no module or optimizer, and leaves tensors to a function that its caller gives. It may use
only the base modules, and does not import PyTorch. Start with wire.py, for the form in which a
state crosses to the engine, and then read decoder.py.
"""
