"""The built-in web page: a chat and a dashboard."""
