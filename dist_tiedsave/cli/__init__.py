"""The dist-tiedsave command."""
