"""Saved results of studies, and the tables and figures that are made from them. Nothing here imports torch."""
