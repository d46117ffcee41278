"""The changes of the input that `robustness` makes."""
