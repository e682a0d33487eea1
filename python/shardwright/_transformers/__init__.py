"""What Transformers and PEFT do between a file and a model, as rules of a policy.

No model is described here. Transformers' own conversion objects are run on symbols, which have a
shape and no elements (symbols.py). What they do to those becomes steps between names (steps.py),
and steps that differ only in numbers become one rule (rules.py). The engine then applies the rules
like any others. Start with loading.py and saving.py.
"""
