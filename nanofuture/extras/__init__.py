"""What the trainer can do without. It imports each of these only when a command or a flag calls for it."""
