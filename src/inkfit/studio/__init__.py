"""The studio: a local web page to try models, collect examples, train and read tables."""
