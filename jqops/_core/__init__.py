"""What an operator is, and how one is applied and differentiated."""
