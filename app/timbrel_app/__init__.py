"""The user interfaces of Timbrel: the window, the command line and the server. They hold no tensors."""
