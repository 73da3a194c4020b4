"""Commands that rebuild the shipped networks. They need the `train` extra."""
