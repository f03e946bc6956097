"""Takes over save_state, load_state and save_model of one Accelerator.

Accelerate's hooks cannot replace an engine's files or commit a folder, so the methods are wrapped.
The stock ones still write and read Accelerate's small files, with the models and optimizers hidden.
"""
