"""One save, as phases: stage, plan, write, commit and clean up."""
