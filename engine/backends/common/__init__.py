"""What several back ends share. Start at `batch`, which lays out a step for all of them."""
