"""Between ranks: agreeing, gathering pieces on the owners of files, and handing them back."""
