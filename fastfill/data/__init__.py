"""Photos, masks, guides, datasets and loaders. Importing this package does not import torch."""
