"""Saves a training run. Every front end goes through `Saver`."""
