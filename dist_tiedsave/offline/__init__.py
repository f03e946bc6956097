"""What the commands do with checkpoints on disk, with no process group."""
