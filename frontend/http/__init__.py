"""HTTP as every API needs it."""
