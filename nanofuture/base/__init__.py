"""What everything else stands on: errors, flag parsing, atomic files and ranks."""
