"""Labelled fields and patches: their discovery, splits, augmentation and tile cache."""
