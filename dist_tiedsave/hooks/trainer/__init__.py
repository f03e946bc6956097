"""Takes over the checkpoints of one transformers Trainer, which never calls save_state.

The instance gets a class with our subclass between its own class and Trainer. A subclass's overrides
therefore run as before, and their calls to super() reach us.
"""
