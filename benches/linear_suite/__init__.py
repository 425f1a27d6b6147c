"""The parts of benches/linear.py. Only the worker processes import PyTorch."""
