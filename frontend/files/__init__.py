"""The files that users keep: graphs as JSON, and built plans. docs/serving.md has the formats."""
