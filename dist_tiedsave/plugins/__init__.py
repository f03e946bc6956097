"""Lets the YAML file of a fine-tuning stack carry `register`'s options. Each module imports its stack."""
