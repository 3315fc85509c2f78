"""The PyTorch networks behind the samples and the whole-model benchmark."""
