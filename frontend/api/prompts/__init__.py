"""The API of pinned prompts."""
