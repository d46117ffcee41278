"""The two switches for speed that apply to a whole process. The kernels are in `routelens.routing.kernels`."""
