"""The engine thread and its messages. Importing this package does not import torch."""
