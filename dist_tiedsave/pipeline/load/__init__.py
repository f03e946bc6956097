"""One load: match names, refuse what does not fit, and fill the live tensors."""
