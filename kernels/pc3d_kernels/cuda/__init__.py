"""GPU operators on tensors. Each also runs on the CPU, where CI tests it."""
