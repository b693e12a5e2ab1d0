"""The typed settings of a training run, and their loading from YAML."""
