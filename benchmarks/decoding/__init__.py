"""Decoding one token for each sequence of a batch, through torch.compile and through the fluent API."""
