"""Each kind of training state, out and back in: optimizers, schedulers, generators and other objects."""
