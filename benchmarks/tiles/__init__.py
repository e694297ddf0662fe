"""Times the Hopper kernels' tiles, and fits the model that chooses among them."""
