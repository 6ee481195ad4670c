"""Dtypes, safe arithmetic, norms, stochastic rounding and quantization."""
