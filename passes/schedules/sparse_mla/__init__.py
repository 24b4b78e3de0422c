"""Sparse multi-head latent attention."""
