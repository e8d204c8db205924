"""Files of expected failures and skips: reading, applying and writing them."""
