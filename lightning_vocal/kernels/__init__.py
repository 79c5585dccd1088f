"""The inference core's operations: one a file, a Triton kernel beside its plain PyTorch reference.

All of them are private to the package. Activations are channels-last. Sums are float32 whatever the
operands are, and are taken in an order that depends on neither the batch nor the run.
"""
