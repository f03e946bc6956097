"""When a checkpoint is due: by the clock, or because of a signal."""
