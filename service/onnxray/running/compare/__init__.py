"""How far outputs moved, and which nodes moved them."""
