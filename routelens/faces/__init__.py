"""The functions that swap parts and make the controls, under their public path."""
