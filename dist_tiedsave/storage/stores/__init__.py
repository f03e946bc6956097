"""Where checkpoints are kept: a file system or a bucket."""
