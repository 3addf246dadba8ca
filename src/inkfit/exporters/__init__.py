"""A model in forms that run without inkfit. The package's name leaves `inkfit.export` free."""
