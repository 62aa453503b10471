"""What is done with a trained model: decoding, evaluation and export."""
