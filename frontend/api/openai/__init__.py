"""Internal: the OpenAI API."""
