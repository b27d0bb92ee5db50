"""The Q and V networks: their architectures, their inputs and their outputs."""
