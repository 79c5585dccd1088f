"""One operation a file: a Triton kernel beside its plain PyTorch reference."""
