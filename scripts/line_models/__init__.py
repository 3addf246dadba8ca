"""Training of the CTC models in inkfit.ocr.readers.line_models."""
