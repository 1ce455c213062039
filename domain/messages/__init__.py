"""Message statuses, and the notices and reasons that explain them."""
