"""What this machine offers: its GPUs, cores and memory. Start at `device.choose_device`."""
