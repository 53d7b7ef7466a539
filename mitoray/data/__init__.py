"""Images, annotations, data sets, splits and generated tissue."""
