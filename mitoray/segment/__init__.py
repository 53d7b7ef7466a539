"""The first stage: a segmenter whose peaks are the candidates."""
