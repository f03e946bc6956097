"""The state of a training run, out and back in. Every front end comes through here."""
