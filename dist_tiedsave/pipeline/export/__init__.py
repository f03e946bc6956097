"""What is written of one model, and the export of a model alone."""
