"""Where tokens come from: text, shards, tokenizers and tasks."""
