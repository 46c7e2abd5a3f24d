"""Random graphs over every operation, held to PyTorch in float64. `python -m tests.fuzz --help` starts a long run."""
