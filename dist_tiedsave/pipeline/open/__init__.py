"""Opens a checkpoint for all ranks: finds its files, verifies them and serves their bytes."""
