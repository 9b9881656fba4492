"""The implementations of a model's layers."""
