"""From flags to a finished run: defaults, devices, memory and the run folder."""
