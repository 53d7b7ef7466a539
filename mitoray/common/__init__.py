"""Plumbing that every package shares: errors, files, progress, devices and networks."""
