"""PyTorch's own account of a training step's memory, on fake tensors: any world size, and no GPU."""
