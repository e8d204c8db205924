"""What stands behind the methods of `World`."""
