"""The integration with accelerate, which lets its scripts run on the engine. Only `Accelerator` is public."""
