"""Image decoding, ink segmentation, and the preprocessing that every model file embeds."""
