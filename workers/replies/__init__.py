"""Internal: the structure of replies, as it is read from them and as it is enforced."""
