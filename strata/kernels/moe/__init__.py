"""Mixtures of experts: routing, and the expert cache's decisions."""
