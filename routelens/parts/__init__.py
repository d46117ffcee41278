"""The face test: find landmarks, swap parts, and make the controls that keep the test fair."""
