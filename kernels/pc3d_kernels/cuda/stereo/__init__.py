"""Semi-global matching on tensors."""
