"""`python -m shardwright`, which is the `shardwright` command."""

from ._command import main

main()
