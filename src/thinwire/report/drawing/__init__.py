"""Everything that needs Matplotlib. The rest of the package imports it only when it draws."""
