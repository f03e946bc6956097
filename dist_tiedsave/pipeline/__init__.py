"""Saving and loading, put together from the layers below."""
