"""Pretrains the detail hypernetwork. README.md here gives the commands and the image credits."""
