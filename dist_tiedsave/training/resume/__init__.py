"""Resumes a training run. Every front end goes through `Resume`."""
