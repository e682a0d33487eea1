"""A whole state: describing it to the engine, and handing the loaded values back to its objects.

It may use all the other subpackages, and imports PyTorch only once the state has shown that the
caller has. Start with saving.py and loading.py, which have the steps around the engine's work.
encoder.py walks a state, target.py extends that for a load, and merger.py puts the result in place.
"""
