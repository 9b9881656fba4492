"""The engine as seen without HTTP: requests in, events out."""
