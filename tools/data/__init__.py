"""Generation of training data, large inputs and bundled models."""
