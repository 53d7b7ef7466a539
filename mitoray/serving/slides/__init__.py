"""Whole slides in the service: their list, uploads, jobs, tiles and reviews."""
