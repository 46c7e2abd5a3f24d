"""The files that users keep: graphs as JSON, and built plans. docs/formats.md has the formats."""
