"""Runs a small kernel of every engine and header under compute-sanitizer: `python -m tests.sanitize`."""
