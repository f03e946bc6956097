"""A run's place in its data: followed while it trains, saved in samples, and found again on any number of ranks."""
