"""The second stage: backbone features of the patch around a candidate."""
