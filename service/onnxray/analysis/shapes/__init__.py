"""What one node yields, given what is known of its inputs: types, shapes and small values."""
