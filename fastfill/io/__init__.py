"""Images, masks and guides, in and out. Nothing here imports PyTorch."""
