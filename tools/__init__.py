"""Scripts that make the manual's generated pages and its site."""
