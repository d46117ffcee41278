"""The replacement links that the interventions use, and what is measured under them."""
