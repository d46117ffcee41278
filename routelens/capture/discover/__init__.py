"""Finds the links in a model that was not written for routelens, from how its data flows."""
