"""Attention as models call it, against its peers: `python -m benchmarks.attention_options`."""
