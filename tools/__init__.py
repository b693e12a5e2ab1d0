"""Development scripts. Run one from the repository root as `python -m tools.GROUP.NAME`."""
