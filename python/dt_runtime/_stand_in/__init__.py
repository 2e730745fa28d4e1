"""What lets a script that was written for accelerate run on the engine. Only `Accelerator` is public."""
