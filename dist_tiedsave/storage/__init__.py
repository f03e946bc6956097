"""What is on disk: safetensors files, the manifest and the commit. Nothing here imports torch."""
