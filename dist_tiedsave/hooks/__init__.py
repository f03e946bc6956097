"""Who calls us: Accelerator, Trainer and save_pretrained."""
