"""What the rules for matrices share: seeing a leaf as matrices, and multiplying those quickly."""
