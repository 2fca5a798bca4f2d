"""The kernels of a vision encoder. cpu/vision.py is their reference."""
