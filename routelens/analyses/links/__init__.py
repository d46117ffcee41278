"""What the interventions rest on: the links that stand in for a model's own, and where they come from."""
