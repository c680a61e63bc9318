"""Reading diffusers scheduler configs."""
