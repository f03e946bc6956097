"""Tensors, pieces, ties and plans. Nothing here does I/O or talks to another rank."""
