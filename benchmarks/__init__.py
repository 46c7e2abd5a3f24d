"""Times our plans against cuDNN, PyTorch and torch.compile: `python -m benchmarks --help`."""
