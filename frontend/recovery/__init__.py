"""Carries requests over the loss of a worker."""
