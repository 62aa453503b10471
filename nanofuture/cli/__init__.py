"""The commands of a script: train, sample, eval, inspect and export."""
