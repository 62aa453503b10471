"""A script's commands: train, sample and eval. The others are in extras/."""
