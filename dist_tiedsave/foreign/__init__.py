"""Checkpoints on disk, whoever wrote them, described as pieces."""
