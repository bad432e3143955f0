"""Graph to kernels: what is stored, what is recomputed, and which loops are fused."""
