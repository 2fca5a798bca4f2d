"""The layers that families are built from. Each reads its weights' descriptions, and computes only through `Ops`."""
