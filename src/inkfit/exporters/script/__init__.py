"""Exporting a run as a plain PyTorch script. The entry point is `writing.write_script`."""
