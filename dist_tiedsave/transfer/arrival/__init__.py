"""Who takes part in a save, where the script may call it on one rank or on all."""
