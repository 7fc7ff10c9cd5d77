"""What `fit` takes its batches from: data sets, iterables and PyTorch's loaders."""
