"""`python -m inkfit` is the `inkfit` command."""

from inkfit.cli import main

if __name__ == "__main__":
    main()
