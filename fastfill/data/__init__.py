"""Datasets, the sample plan, random masks and the training loader. Importing this package does not import torch."""
