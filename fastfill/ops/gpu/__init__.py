"""The GPU kernels of the primitives, and the choice among them."""
