"""Makes a checkpoint appear whole or not at all."""
