"""Plug-ins for training frameworks: `lightning`, `transformers` and `torchtitan`.

Each imports its framework, and so is imported only on demand. Each keeps the framework's names for
checkpoints and its rules for which ones stay, and does the saving and loading by the public calls.
"""
