"""Problems, their columns and chains, samplers, mistakes and problem files. No torch."""
