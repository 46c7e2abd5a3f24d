"""Ways to see inside a graph. Nothing here changes one."""
