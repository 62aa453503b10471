"""Measuring, experiments, tables and figures, for bench.py and reproduce.py."""
