"""Quicker ways to run PyTorch's own modules, applied from outside. An edit to the core needs no matching edit here."""
