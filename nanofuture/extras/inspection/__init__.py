"""`inspect`: what an objective predicts at each position of a text, for a terminal, a page or a notebook."""
