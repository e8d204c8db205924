"""What each rank holds of a tensor, and how the pieces make up the whole."""
