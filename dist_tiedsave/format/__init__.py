"""Typed records of all that is on disk. Nothing here touches a file: `storage/` reads and writes the bytes."""
