"""The earlier name of `python -m ci.variant_tables`, which keeps working."""

from .variant_tables import main

if __name__ == "__main__":
    main()
