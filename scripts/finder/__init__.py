"""The ink finder's synthetic training data, U-Net and training loop."""
