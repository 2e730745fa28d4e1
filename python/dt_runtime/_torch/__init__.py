"""Puts plain PyTorch on dt's engine: its modules, gradients, optimizers and process groups."""
