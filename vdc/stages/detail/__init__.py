"""The detail stage: a pretrained network, conditioned on the example pairs."""
