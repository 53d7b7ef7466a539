"""Points in micrometres, tiling and matching."""
