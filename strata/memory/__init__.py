"""The memory plan: what goes on which device, settled before anything is loaded."""
