"""The readers of annotation files. `registry` chooses among them."""
