"""Checks of a checkpoint's small files, which a resume makes before it changes anything."""
