"""Reads images, slides and annotation files."""
