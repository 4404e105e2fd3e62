"""Moves files between the server and a browser: uploads, thumbnails and archives."""
