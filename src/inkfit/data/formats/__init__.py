"""Readers of data formats. `data.loading` lists them in the order in which they are tried."""
