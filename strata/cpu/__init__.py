"""The numpy back end: the whole model without a GPU, and the bit-exact oracle of every kernel."""
