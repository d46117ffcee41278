"""Fast paths of the routing loop, on plain tensors. `routelens.routing.fused` decides when they are taken."""
