"""What the rest of the trainer stands on: messages, the command line, atomic files and ranks."""
