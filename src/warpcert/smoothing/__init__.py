"""Noises, and apart from them the regions that votes certify. Only the noises need PyTorch."""
