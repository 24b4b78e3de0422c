"""Other libraries' entry points, with their signatures and conventions. Forward only."""
