"""Internal: what the server measures about its requests, and the routes that report it."""
