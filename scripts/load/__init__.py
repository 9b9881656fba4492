"""Internal: `stoker parallel` and `stoker bench`, which load any OpenAI-compatible server."""
