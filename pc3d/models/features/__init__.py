"""The per-point input features that a model selects by name."""
