"""Short programs that show the API at work. Run them from the repository root."""
