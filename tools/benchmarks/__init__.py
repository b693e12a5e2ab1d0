"""Speed and memory measurements for docs/benchmarks.md."""
