"""Image input: decoding, preprocessing and the vision encoders."""
