"""Each analysis takes a model and batches of images, and returns a DataFrame."""
