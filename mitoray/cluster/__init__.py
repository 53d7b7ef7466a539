"""Starting Ray, and placing work on CPUs and GPUs."""
