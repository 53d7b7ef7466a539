"""The Ray Serve app: an ingress, a segmentation and a classification deployment."""
