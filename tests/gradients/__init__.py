"""Tests of `graph.gradients`."""
