"""Checkpoints on disk, ours and other tools', read with no process group."""
